//! The S3 server of the tests: one in this process, or the one that `LAKESNAP_TEST_S3_*` name.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use s3s::access::S3Access;
use s3s::auth::SimpleAuth;
use s3s::dto::HeadObjectInput;
use s3s::service::S3ServiceBuilder;
use s3s::{S3Request, S3Result, s3_error};

use super::RUNTIME;

pub static SERVER: LazyLock<Server> = LazyLock::new(|| Server::named().unwrap_or_else(Server::start));

pub struct Server {
    pub endpoint: String,
    pub access_key: String,
    pub secret_key: String,
    pub bucket: String,
}

impl Server {
    fn named() -> Option<Self> {
        let variable = |name: &str| std::env::var(format!("LAKESNAP_TEST_S3_{name}"));
        let required = |name: &str| variable(name).unwrap_or_else(|_| panic!("set LAKESNAP_TEST_S3_{name} too"));
        Some(Self {
            endpoint: variable("ENDPOINT").ok()?,
            access_key: required("ACCESS_KEY"),
            secret_key: required("SECRET_KEY"),
            bucket: required("BUCKET"),
        })
    }

    fn start() -> Self {
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let server = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            access_key: "test-access-key".into(),
            secret_key: "test-secret-key".into(),
            bucket: "lake".into(),
        };
        // A static is never dropped, so the files go where `cargo clean` finds them.
        let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("s3-{}", uuid::Uuid::new_v4()));
        std::fs::create_dir_all(root.join(&server.bucket)).unwrap();
        let mut service = S3ServiceBuilder::new(s3s_fs::FileSystem::new(&root).unwrap());
        service.set_access(NoFolders(root));
        service.set_auth(SimpleAuth::from_single(server.access_key.as_str(), server.secret_key.as_str()));
        let service = service.build();
        RUNTIME.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let http = Builder::new(TokioExecutor::new());
                tokio::spawn(http.serve_connection(TokioIo::new(socket), service.clone()).into_owned());
            }
        });
        server
    }

    pub fn variables(&self) -> [(&str, &str); 4] {
        [
            ("AWS_ENDPOINT_URL", &self.endpoint),
            ("AWS_ACCESS_KEY_ID", &self.access_key),
            ("AWS_SECRET_ACCESS_KEY", &self.secret_key),
            ("AWS_REGION", "us-east-1"),
        ]
    }

    pub fn client(&self) -> Arc<AmazonS3> {
        let builder = AmazonS3Builder::new()
            .with_endpoint(&self.endpoint)
            .with_allow_http(true)
            .with_access_key_id(&self.access_key)
            .with_secret_access_key(&self.secret_key)
            .with_bucket_name(&self.bucket);
        Arc::new(builder.build().unwrap())
    }
}

/// S3 has no object at a prefix, where s3s-fs fails on its own folder.
struct NoFolders(PathBuf);

#[async_trait::async_trait]
impl S3Access for NoFolders {
    async fn head_object(&self, request: &mut S3Request<HeadObjectInput>) -> S3Result<()> {
        let is_folder = self.0.join(&request.input.bucket).join(&request.input.key).is_dir();
        if is_folder { Err(s3_error!(NoSuchKey)) } else { Ok(()) }
    }
}
