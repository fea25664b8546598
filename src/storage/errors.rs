//! Putting a store's failures into words, without its credentials.

use std::fmt::Display;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::model::{Error, ErrorKind, Result};

const RECONNECTS: usize = 4;
const QUICK_FAILURE: Duration = Duration::from_secs(20);

pub fn changed_while_read(url: impl Display) -> Error {
    Error::refused(format!("{url} changed or disappeared while it was being read"))
        .hint("nothing was written; run again once its writer has finished, or set `ready_marker` to wait for it")
}

/// Blanks what a request's URL or a store's reply can hold of credentials.
pub fn without_secrets(message: &str) -> String {
    static SECRETS: LazyLock<regex::Regex> = LazyLock::new(|| {
        let in_query = r"([?&](?:sig|x-amz-[a-z-]+|x-goog-[a-z-]+|access_token)=)[^&\s)]+";
        let in_reply = r"(<(?:AWSAccessKeyId|SignatureProvided|CanonicalRequest\w*|StringToSign\w*|Token-0)>)[^<]*";
        regex::Regex::new(&format!(r"(?i){in_query}|{in_reply}|(://)[^/@\s]+:[^/@\s]+@")).expect("the pattern is valid")
    });
    SECRETS.replace_all(message, "$1$2$3***").into_owned()
}

/// Tells a store that failed a Delta library, where trying again may help, from something that cannot be read.
pub fn library_failure(what: impl Display, error: &(dyn std::error::Error + 'static)) -> Error {
    let is_storage =
        std::iter::successors(Some(error), |error| error.source()).any(|cause| match cause.downcast_ref() {
            Some(cause) => !matches!(cause, object_store::Error::NotFound { .. }),
            // The kernel hides its causes, and the Parquet reader turns them into text.
            None => ["interacting with object store", "External: Generic"]
                .iter()
                .any(|sign| cause.to_string().contains(sign)),
        });
    let message =
        format!("cannot read {what}: {}", without_secrets(error.to_string().lines().next().unwrap_or_default()));
    if is_storage { Error::storage(message) } else { Error::refused(message) }
}

/// Repeats a read by a Delta library, which gives up when a connection breaks in the middle of a reply. A failure that
/// took long has been through the store's own retries, and stands.
pub fn with_reconnects<T>(read: impl Fn() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    for _ in 0..RECONNECTS {
        match read() {
            Err(error) if error.kind == ErrorKind::Storage && started.elapsed() < QUICK_FAILURE => {}
            done => return done,
        }
    }
    read()
}
