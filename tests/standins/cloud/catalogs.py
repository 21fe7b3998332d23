"""SkyPilot's price catalogs, as a laptop has them in its cache."""

import csv
import io


def row(instance, accelerator, hardware, usd_per_hour, region, cores=30, memory_gib=200, **more):
    gpus = [{"Name": accelerator, "Count": hardware.gpus, "MemoryInfo": {"SizeInMiB": hardware.gpu_mib}}]
    return {
        "InstanceType": instance,
        "AcceleratorName": accelerator,
        "AcceleratorCount": hardware.gpus or "",
        "vCPUs": cores,
        "MemoryGiB": memory_gib,
        "Price": usd_per_hour,
        "Region": region,
        "GpuInfo": {"Gpus": gpus, "TotalGpuMemoryInMiB": hardware.gpu_mib} if hardware.gpus else "",
        "SpotPrice": "",
        **more,
    }


def files(cloud, rows):
    table = io.StringIO()
    writer = csv.DictWriter(table, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    names = sorted({one["AcceleratorName"] for one in rows} - {""})
    return {
        f".sky/catalogs/v8/{cloud}/vms.csv": table.getvalue(),
        ".sky/catalogs/v8/common/accelerators.csv": "AcceleratorName,Clouds\n"
        + "".join(f"{name},\"['Lambda', 'AWS', 'RunPod']\"\n" for name in names),
        ".sky/catalogs/v8/common/metadata.csv": "GPU,MemoryGB,Manufacturer\n",
    }
