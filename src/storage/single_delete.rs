//! Deleting one object with a plain DELETE.
//!
//! `object_store` deletes even one object through the batch API, which OneLake and some S3 clones lack, and in which S3
//! can report `SlowDown` under a status of 200 that is never retried.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use object_store::client::HttpRequestBody;
use object_store::path::Path;
use object_store::signer::Signer;

use super::http::LazyClient;

const SIGNATURE_LIFETIME: Duration = Duration::from_secs(600);

pub struct SingleDelete {
    pub signer: Arc<dyn Signer>,
    pub client: Arc<LazyClient>,
}

impl SingleDelete {
    /// Whether the object is gone afterwards.
    pub async fn delete(&self, path: &Path) -> bool {
        let status = async {
            let url = self.signer.signed_url(Method::DELETE, path, SIGNATURE_LIFETIME).await.ok()?;
            let request = http::Request::delete(url.as_str()).body(HttpRequestBody::empty()).ok()?;
            Some(self.client.execute(request).await?.status())
        };
        status.await.is_some_and(|status| status.is_success() || status == StatusCode::NOT_FOUND)
    }
}
