"""AWS in the stand-in cloud: moto behind AWS's own host names, with a machine behind each instance.

moto accepts any key and invents its addresses, so requests pass through here. Keys are checked as AWS does, and an
instance gets its role's key from a metadata service only if it was started with an instance profile.
"""

import base64
import http.client
import json
import re
import socket
from urllib.parse import parse_qsl

from tests.standins.cloud import catalogs
from tests.standins.cloud.machine import Hardware
from tests.standins.cloud.world import GATEWAY, Machines, wait_for

SECRET = "aws-secret-0123456789"
REGION, ZONE_ID, ZONE = "us-east-1", "use1-az1", "us-east-1b"
_USER_KEY, _ROLE_KEY = "AKIAUSER", "ASIAROLE"
_HOSTS = (
    f"ec2.{REGION}.amazonaws.com",
    "iam.amazonaws.com",
    "sts.amazonaws.com",
    f"sts.{REGION}.amazonaws.com",
)
_METADATA, _PORT = "metadata.standin", 5000
_HARDWARE, _USD_PER_HOUR, _SPOT_USD_PER_HOUR = Hardware("NVIDIA A10G", 1, 23028), 1.0, 0.4
# What an account that has used SkyPilot has, and a route to the internet, which moto's default network lacks.
_PREPARE = f"""
import boto3
iam, ec2 = (boto3.client(name, "{REGION}", endpoint_url="http://{GATEWAY}:{_PORT}") for name in ("iam", "ec2"))
iam.create_role(RoleName="skypilot-v1", AssumeRolePolicyDocument="{{}}")
iam.create_instance_profile(InstanceProfileName="skypilot-v1")
iam.add_role_to_instance_profile(InstanceProfileName="skypilot-v1", RoleName="skypilot-v1")
gateway = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
table = ec2.describe_route_tables()["RouteTables"][0]
ec2.attach_internet_gateway(InternetGatewayId=gateway, VpcId=table["VpcId"])
ec2.create_route(RouteTableId=table["RouteTableId"], DestinationCidrBlock="0.0.0.0/0", GatewayId=gateway)
print(ec2.describe_images(Owners=["amazon"])["Images"][0]["ImageId"])
"""


class Aws:
    def __init__(self, world):
        self._world, self.instances, self.launches = world, {}, []
        python = ["env", "-i", "AWS_ACCESS_KEY_ID=a", "AWS_SECRET_ACCESS_KEY=b", world.image.moto()]
        world.start([*python, "-m", "moto.server", "-H", GATEWAY, "-p", _PORT], world.path / "moto.log")
        wait_for(lambda: world.inside(lambda: socket.socket().connect_ex((GATEWAY, _PORT))) == 0, "moto")
        log = world.path / "moto-prepare.log"
        assert world.start([*python, "-c", _PREPARE], log).wait() == 0, log.read_text()
        self._image = log.read_text().split()[-1]
        for host in _HOSTS:
            world.serve(host, self._answer)
        world.serve(_METADATA, self._metadata, port=80)
        Machines(world, "aws", self)

    def files(self):
        """The key is in the profile `lab`. The default profile's has been revoked."""
        more = {"SpotPrice": _SPOT_USD_PER_HOUR, "AvailabilityZone": ZONE_ID, "Arch": "x86_64"}
        rows = [
            catalogs.row("g5.xlarge", "A10G", _HARDWARE, _USD_PER_HOUR, REGION, 4, 16, **more),
            catalogs.row("m6i.2xlarge", "", Hardware(), 0.38, REGION, 8, 32, **more),
        ]
        tags = ("custom-gpu-ubuntu", "custom-gpu-ubuntu-cuda13", "custom-cpu-ubuntu")
        profile = "[{}]\naws_access_key_id = {}\naws_secret_access_key = " + f"{SECRET}\n"
        tags += tuple(f"{tag}-ray256" for tag in tags)  # SkyPilot asks for the latter from 0.14.3
        return catalogs.files("aws", rows) | {
            ".aws/credentials": profile.format("default", "AKIAREVOKED") + profile.format("lab", _USER_KEY),
            ".sky/catalogs/v8/aws/images.csv": "Tag,Region,OS,OSVersion,ImageId,CreationDate\n"
            + "".join(f"skypilot:{tag},{REGION},ubuntu,22.04,{self._image},20260101\n" for tag in tags),
            ".sky/catalogs/v8/aws/instance_quota_mapping.csv": "InstanceType,SpotInstanceCode,OnDemandInstanceCode\n",
        }

    def _metadata(self, request):
        if request.method == "PUT":
            return 200, b"token"
        if not any(
            self.machines.address(name) == request.sender for name, role in self.instances.items() if role
        ):
            return 404, b""
        if request.path.endswith("security-credentials/"):
            return 200, b"skypilot-v1"
        key = {
            "AccessKeyId": _ROLE_KEY,
            "SecretAccessKey": "role",
            "Token": "t",
            "Expiration": "2099-01-01T00:00:00Z",
        }
        return 200, json.dumps(key).encode()

    def _answer(self, request):
        if not re.search(f"Credential=({_USER_KEY}|{_ROLE_KEY})/", request.headers.get("Authorization", "")):
            return 401, b"<Response><Errors><Error><Code>AuthFailure</Code></Error></Errors></Response>"
        form, body = dict(parse_qsl(request.body.decode())), request.body
        if form["Action"] == "DescribeRegions":  # the account has no other region enabled
            body += f"&RegionName.1={REGION}".encode()
        connection = http.client.HTTPConnection(GATEWAY, _PORT)
        connection.sock = self._world.inside(socket.create_connection, (GATEWAY, _PORT))
        connection.request("POST", "/", body, request.headers | {"Content-Length": str(len(body))})
        reply = connection.getresponse()
        text = reply.read().decode()
        connection.close()
        if reply.status == 200 and form["Action"] == "RunInstances":
            self._start(re.search("<instanceId>(.*?)<", text)[1], form)
        if reply.status == 200 and form["Action"] == "TerminateInstances":
            for name in (value for key, value in form.items() if key.startswith("InstanceId.")):
                self.machines.end(name, request.sender)
        return reply.status, re.sub(
            r"(?s)<instanceId>(.*?)<.*?(?=<instanceId>|$)", self._readdressed, text
        ).encode()

    def _readdressed(self, found):
        if found[1] not in self.instances:
            return found[0]
        return re.sub(
            r"(<(?:ipAddress|privateIpAddress)>)[^<]*", rf"\g<1>{self.machines.address(found[1])}", found[0]
        )

    def _start(self, name, form):
        spot = "InstanceMarketOptions.MarketType" in form
        self.launches.append(form)
        self.instances[name] = any(key.startswith("IamInstanceProfile") for key in form)
        public_key = re.search(r"ssh-\S+ \S+", base64.b64decode(form["UserData"]).decode())[0]
        env = {
            "AWS_EC2_METADATA_DISABLED": "false",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{_METADATA}",
        }
        self.machines.start(
            name, _HARDWARE, _SPOT_USD_PER_HOUR if spot else _USD_PER_HOUR, public_key=public_key, env=env
        )
