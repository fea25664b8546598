"""Runs a command beside a fresh MinIO, which the `LAKESNAP_TEST_S3_*` variables describe."""

import os
import subprocess
import sys

from scripts.support.servers import minio

if __name__ == "__main__":
    with minio() as bucket:
        server = {
            "LAKESNAP_TEST_S3_ENDPOINT": bucket.options["aws_endpoint_url"],
            "LAKESNAP_TEST_S3_ACCESS_KEY": bucket.options["aws_access_key_id"],
            "LAKESNAP_TEST_S3_SECRET_KEY": bucket.options["aws_secret_access_key"],
            "LAKESNAP_TEST_S3_BUCKET": bucket.path,
        }
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | server))
