//! The HTTP client under every store. It gives up on a request that has stalled, however long a moving one takes.
//!
//! `object_store` limits only the time of a whole request, which a slow link cannot meet.

use std::time::Duration;

use futures::StreamExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{ClientConfigKey, ClientOptions};
use tokio::time::timeout;

use super::window::Slot;

/// The progress of an upload cannot be seen, so it gets the `timeout` once more for every so many bytes.
const UPLOAD_BYTES_PER_TIMEOUT: usize = 1280 << 10;
/// Room for a reply is set aside on its own word only up to this size.
const MOST_RESERVED_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let stated = options.get_config_value(&ClientConfigKey::Timeout);
        let longest_stall = stated.map_or(Ok(Duration::MAX), |text| humantime::parse_duration(&text));
        let longest_stall =
            longest_stall.map_err(|error| object_store::Error::Generic { store: "`timeout`", source: error.into() })?;
        let inner = ReqwestConnector::default().connect(&options.clone().with_timeout_disabled())?;
        Ok(HttpClient::new(Client { inner, longest_stall }))
    }
}

#[derive(Debug)]
struct Client {
    inner: HttpClient,
    longest_stall: Duration,
}

#[async_trait::async_trait]
impl HttpService for Client {
    /// A [`Slot`] among the request's extensions hears of each piece of the reply.
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let stalled = |elapsed| HttpError::new(HttpErrorKind::Timeout, elapsed);
        let slot = request.extensions().get::<Slot>().cloned();
        let is_head = request.method() == http::Method::HEAD;
        let timeouts = 1 + request.body().content_length() / UPLOAD_BYTES_PER_TIMEOUT;
        let reply = timeout(self.longest_stall.saturating_mul(timeouts as u32), self.inner.execute(request));
        let (head, body) = reply.await.map_err(stalled)??.into_parts();

        let length = head.headers.get(http::header::CONTENT_LENGTH).and_then(|text| text.to_str().ok()?.parse().ok());
        let mut bytes = Vec::with_capacity(length.filter(|_| !is_head).unwrap_or(0).min(MOST_RESERVED_BYTES));
        let mut pieces = body.bytes_stream();
        while let Some(piece) = timeout(self.longest_stall, pieces.next()).await.map_err(stalled)?.transpose()? {
            bytes.extend_from_slice(&piece);
            slot.iter().for_each(|slot| slot.advance(piece.len()));
        }
        Ok(HttpResponse::from_parts(head, bytes.into()))
    }
}

/// For the requests that `object_store` has no call for. It is made on first use, as loading certificates takes time.
pub struct LazyClient {
    options: ClientOptions,
    client: std::sync::OnceLock<Option<HttpClient>>,
}

impl LazyClient {
    /// `setting` gives the store's own value of each option.
    pub fn new(setting: impl Fn(ClientConfigKey) -> Option<String>) -> Self {
        use ClientConfigKey::*;
        let keys = [
            AllowInvalidCertificates,
            ConnectTimeout,
            Http1Only,
            Http2Only,
            ProxyCaCertificate,
            ProxyExcludes,
            ProxyUrl,
            Timeout,
            UserAgent,
        ];
        let settings = keys.into_iter().filter_map(|key| Some((key, setting(key)?)));
        // Every URL is the store's own, so plain HTTP is used only where the store already uses it.
        let defaults = ClientOptions::new().with_allow_http(true);
        let options = settings.fold(defaults, |options, (key, value)| options.with_config(key, value));
        Self { options, client: std::sync::OnceLock::new() }
    }

    /// `None` if there was no reply.
    pub async fn execute(&self, request: HttpRequest) -> Option<HttpResponse> {
        self.client.get_or_init(|| Connector.connect(&self.options).ok()).as_ref()?.execute(request).await.ok()
    }
}
