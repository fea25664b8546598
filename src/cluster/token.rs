//! The secret that every call within a cluster carries.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::model::{CLUSTER_TOKEN_VARIABLE, Error, Result};

/// Below the user's home folder.
const SHARED_FILE: &str = ".local/state/lakesnap/cluster-token";

/// It holds only a hash of the token, so no message can quote that.
#[derive(Clone)]
pub struct Token {
    user_agent: String,
}

impl Token {
    /// That of the environment. Where `is_local`, the processes of one user otherwise share a random one.
    pub fn find(is_local: bool) -> Result<Self> {
        let given = std::env::var(CLUSTER_TOKEN_VARIABLE).ok().filter(|token| !token.trim().is_empty());
        let set_it =
            format!("set `{CLUSTER_TOKEN_VARIABLE}` to one long random secret for every process of the cluster");
        let secret = match (given, std::env::home_dir().filter(|_| is_local)) {
            (Some(secret), _) => secret,
            (None, Some(home)) => {
                let path = home.join(SHARED_FILE);
                let unusable = |error| Error::config(format!("cannot use the token in {}: {error}", path.display()));
                shared(&path).map_err(|error| unusable(error).hint(format_args!("delete that file, or {set_it}")))?
            }
            (None, None) => return Err(Error::config("a cluster that is not on loopback needs a token").hint(set_it)),
        };
        Ok(Self { user_agent: format!("lakesnap/{}", hex::encode(Sha256::digest(secret.trim()))) })
    }

    /// The token travels as the `User-Agent`, which is the only header that Ballista lets us set on its shuffle reads.
    pub fn user_agent(&self) -> &str {
        &self.user_agent
    }

    pub fn is_in(&self, headers: &http::HeaderMap) -> bool {
        let agent = headers.get(http::header::USER_AGENT).and_then(|agent| agent.to_str().ok()).unwrap_or_default();
        // Libraries add their own names. The time that it takes to compare two hashes says nothing of what was hashed.
        agent.split(' ').any(|given| Sha256::digest(given) == Sha256::digest(&self.user_agent))
    }
}

fn shared(path: &Path) -> io::Result<String> {
    if let Some(folder) = path.parent().filter(|_| !path.exists()) {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        // A temporary file is private from the start.
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        write!(draft, "{}{}", uuid::Uuid::new_v4().simple(), uuid::Uuid::new_v4().simple())?;
        // Of processes that start at once, the first one's token counts.
        match draft.persist_noclobber(path) {
            Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => return Err(failure.error),
            _ => {}
        }
    }
    let secret = fs::read_to_string(path)?;
    match fs::metadata(path)?.permissions().mode() & 0o077 {
        0 if secret.trim().is_empty() => Err(io::Error::other("it is empty")),
        0 => Ok(secret),
        _ => Err(io::Error::other("other users have access to it")),
    }
}
