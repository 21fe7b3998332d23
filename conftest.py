import os

# No test may reach a provider, even with a key that it made up.
os.environ.setdefault("PROXY_BEFORE_TESTS", os.environ.get("HTTPS_PROXY", ""))
os.environ["HTTPS_PROXY"] = "http://127.0.0.1:9"
