//! Having a store copy a range of one object into a part of an upload, which `object_store` has no call for.
//!
//! S3 calls it `UploadPartCopy`, and Azure Put Block From URL. A part that is not copied, for whatever reason, is
//! downloaded and uploaded instead, so nothing here retries or reports a failure.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Method, StatusCode};
use object_store::aws::{AmazonS3, AwsAuthorizer};
use object_store::azure::{AzureAuthorizer, AzureCredential, MicrosoftAzure};
use object_store::client::{HttpRequest, HttpRequestBody};
use object_store::multipart::PartId;
use object_store::path::Path;
use object_store::signer::Signer;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use url::Url;

use super::concurrency_limit::{ConcurrencyLimit, Turn};
use super::http::LazyClient;

const SIGNATURE_LIFETIME: Duration = Duration::from_secs(900);
const ESCAPED_IN_KEYS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub enum Api {
    S3 {
        store: Arc<AmazonS3>,
        bucket: String,
        region: String,
        is_requester_paid: bool,
    },
    Azure {
        store: Arc<MicrosoftAzure>,
        account: String,
        /// Gives a blob's URL, which the store itself cannot do under every kind of credential.
        locator: Box<dyn Signer>,
    },
}

pub struct RangedCopy {
    api: Api,
    client: Arc<LazyClient>,
    under_way: ConcurrencyLimit,
    is_refused: AtomicBool,
}

/// One part of an upload, and the bytes that it is to hold.
pub struct CopiedPart<'a> {
    pub target: &'a Path,
    pub upload_id: &'a str,
    /// From 0.
    pub index: usize,
    pub source: &'a Path,
    pub etag: &'a str,
    pub range: Range<u64>,
}

#[derive(Deserialize)]
struct CopyPartResult {
    #[serde(rename = "ETag")]
    etag: String,
}

impl RangedCopy {
    pub fn new(api: Api, client: Arc<LazyClient>) -> Self {
        Self { api, client, under_way: ConcurrencyLimit::default(), is_refused: AtomicBool::new(false) }
    }

    /// Whether the store has shown that it makes no such copies, or none for these credentials.
    pub fn is_refused(&self) -> bool {
        self.is_refused.load(Relaxed)
    }

    /// Waits until few enough copies are under way.
    pub async fn turn(&self) -> Turn<'_> {
        self.under_way.turn().await
    }

    /// `None` if the part was not copied.
    pub async fn copy(&self, part: &CopiedPart<'_>) -> Option<PartId> {
        if self.is_refused() {
            return None;
        }
        let block = uuid::Uuid::new_v4().simple().to_string();
        let reply = self.client.execute(self.request(part, &block).await?).await?;
        let status = reply.status();
        let is_passing = [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
        if status == StatusCode::NOT_IMPLEMENTED || status.is_client_error() && !is_passing {
            self.is_refused.store(true, Relaxed);
        }
        let body = reply.into_body().bytes().await.ok().filter(|_| status.is_success())?;
        let content_id = match self.api {
            // S3 can report a failure under the status 200, and a clone may take the request for an empty part.
            Api::S3 { .. } => quick_xml::de::from_reader::<_, CopyPartResult>(body.as_ref()).ok()?.etag,
            Api::Azure { .. } => block,
        };
        Some(PartId { content_id })
    }

    /// Azure knows a part by the name `block`.
    async fn request(&self, part: &CopiedPart<'_>, block: &str) -> Option<HttpRequest> {
        let range = format!("bytes={}-{}", part.range.start, part.range.end - 1);
        let put = |url: &Url| http::Request::put(url.as_str()).header(http::header::CONTENT_LENGTH, 0);
        match &self.api {
            Api::S3 { store, bucket, region, is_requester_paid } => {
                let mut url = url_of(store.as_ref(), part.target).await?;
                let upload_id = utf8_percent_encode(part.upload_id, ESCAPED_IN_KEYS);
                url.set_query(Some(&format!("partNumber={}&uploadId={upload_id}", part.index + 1)));
                let source = format!("{bucket}/{}", utf8_percent_encode(part.source.as_ref(), ESCAPED_IN_KEYS));
                let request = put(&url)
                    .header("x-amz-copy-source", source)
                    .header("x-amz-copy-source-range", range)
                    .header("x-amz-copy-source-if-match", part.etag);
                let mut request = request.body(HttpRequestBody::empty()).ok()?;
                let credential = store.credentials().get_credential().await.ok()?;
                let authorizer = AwsAuthorizer::new(&credential, "s3", region).with_request_payer(*is_requester_paid);
                authorizer.authorize(&mut request, None);
                Some(request)
            }
            Api::Azure { store, account, locator } => {
                let mut url = url_of(locator.as_ref(), part.target).await?;
                url.query_pairs_mut()
                    .append_pair("comp", "block")
                    .append_pair("blockid", &BASE64_STANDARD.encode(block));
                let mut request =
                    put(&url).header("x-ms-source-range", range).header("x-ms-source-if-match", part.etag);
                // The request's own authorization does not cover its source.
                let credential = store.credentials().get_credential().await.ok()?;
                let mut source = url_of(locator.as_ref(), part.source).await?;
                match credential.as_ref() {
                    AzureCredential::AccessKey(_) => {
                        source = store.signed_url(Method::GET, part.source, SIGNATURE_LIFETIME).await.ok()?;
                    }
                    AzureCredential::SASToken(pairs) => _ = source.query_pairs_mut().extend_pairs(pairs),
                    AzureCredential::BearerToken(token) => {
                        request = request.header("x-ms-copy-source-authorization", format!("Bearer {token}"));
                    }
                }
                let mut request =
                    request.header("x-ms-copy-source", source.as_str()).body(HttpRequestBody::empty()).ok()?;
                AzureAuthorizer::new(&credential, account).authorize(&mut request);
                Some(request)
            }
        }
    }
}

/// `object_store` shows an object's URL only with a signature.
async fn url_of(signer: &dyn Signer, path: &Path) -> Option<Url> {
    let mut url = signer.signed_url(Method::GET, path, SIGNATURE_LIFETIME).await.ok()?;
    url.set_query(None);
    Some(url)
}
