//! Putting a store's failures into words, without its credentials.

use std::fmt::Display;
use std::sync::LazyLock;

use crate::model::Error;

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
