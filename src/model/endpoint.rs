//! The address of a cluster's scheduler.

use std::fmt;
use std::str::FromStr;

/// A host and a port, written `df://HOST:PORT` or `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (host, port) = text.strip_prefix("df://").unwrap_or(text).trim_end_matches('/').rsplit_once(':')?;
            Some(Self { host: url::Host::parse(host).ok()?.to_string(), port: port.parse().ok()? })
        };
        parse().ok_or("write a host and a port, such as `df://scheduler:50050`")
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
