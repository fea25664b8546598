//! Deleting one object with a plain DELETE.
//!
//! `object_store` deletes even one object through the batch API, which OneLake and some S3 clones lack, and in which S3
//! can report `SlowDown` under a status of 200 that is never retried.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use object_store::ClientOptions;
use object_store::client::{HttpConnector, HttpRequestBody, ReqwestConnector};
use object_store::path::Path;
use object_store::signer::Signer;

const SIGNATURE_LIFETIME: Duration = Duration::from_secs(600);

pub struct SingleDelete {
    signer: Arc<dyn Signer>,
    client_options: ClientOptions,
}

impl SingleDelete {
    /// `options` are the store's, of which those about HTTP apply.
    pub fn new(signer: Arc<dyn Signer>, options: &BTreeMap<String, String>) -> Self {
        let known =
            options.iter().filter_map(|(name, value)| Some((name.trim_start_matches("aws_").parse().ok()?, value)));
        // The URL is the store's own, so plain HTTP is used only where the store already uses it.
        let defaults = ClientOptions::new().with_allow_http(true);
        Self { signer, client_options: known.fold(defaults, |options, (key, value)| options.with_config(key, value)) }
    }

    /// Whether the object is gone afterwards.
    pub async fn delete(&self, path: &Path) -> bool {
        let status = async {
            let url = self.signer.signed_url(Method::DELETE, path, SIGNATURE_LIFETIME).await.ok()?;
            let request = http::Request::delete(url.as_str()).body(HttpRequestBody::empty()).ok()?;
            let client = ReqwestConnector::default().connect(&self.client_options).ok()?;
            Some(client.execute(request).await.ok()?.status())
        };
        status.await.is_some_and(|status| status.is_success() || status == StatusCode::NOT_FOUND)
    }
}
