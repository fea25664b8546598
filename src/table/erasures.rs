//! The record of each erasure, which holds counts and hashes but no value, and the files that belong to one.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{STATE_FOLDER, State};
use crate::model::{Error, Micros, Result, counted, time};
use crate::storage::{Object, StorePath};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErasureKind {
    /// Every version of some keys.
    #[default]
    Keys,
    /// Some columns of some keys.
    Columns,
    /// Some columns of all keys, which have got a mask.
    Masks,
    /// The versions that `keep_history` no longer covers.
    Expiry,
}

/// One line of the journal of erasures.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Erasure {
    pub id: Uuid,
    pub kind: ErasureKind,
    /// The commit that made it.
    pub version: u64,
    pub applied_at: Micros,
    /// How many versions it removed or changed. Format 1 did not record that.
    pub versions: Option<u64>,
    /// No file held any of it, so it may have been a typing error.
    pub found_nothing: bool,
    pub keys: u64,
    pub columns: Vec<String>,
    pub is_forever: bool,
    /// For keys, the moment up to which extracts cannot bring them back. For an expiry, the horizon.
    pub until: Micros,
    pub hashes: KeyHashes,
}

/// Salted hashes of an erasure's keys, in hex.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyHashes {
    /// The `unique_key` that they were made under, and a description of each part's type.
    pub key: Vec<String>,
    pub types: Vec<String>,
    pub exact: String,
    /// Of the numbers and times that parts of text could be read as.
    pub readings: String,
}

impl Erasure {
    pub fn in_words(&self) -> String {
        let keys = counted(self.keys, "key");
        let versions = self.versions.map_or("the versions".to_owned(), |versions| counted(versions, "version"));
        let columns = self.columns.join(", ");
        match self.kind {
            ErasureKind::Keys if self.is_forever => format!("erased {versions} of {keys}, forever"),
            ErasureKind::Keys => format!("erased {versions} of {keys}"),
            ErasureKind::Columns => format!("erased {columns} in {versions} of {keys}"),
            ErasureKind::Masks => format!("masked {columns} in {versions}"),
            ErasureKind::Expiry => format!("expired {versions} that ended by {}", time::text(self.until)),
        }
    }

    /// Whether another `unique_key` would undo it.
    pub fn depends_on_key(&self) -> bool {
        !self.hashes.exact.is_empty() && (self.is_forever || !self.found_nothing)
    }

    /// Where it keeps a file, relative to the table. It has any number of the kind [`ErasureFile::Rows`].
    pub fn path_of(&self, file: ErasureFile) -> String {
        let id = if file == ErasureFile::Rows { Uuid::new_v4() } else { self.id };
        format!("{STATE_FOLDER}/{:010}-{id}{}", self.version, file.ending())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErasureFile {
    /// What is left to do after the commit.
    Purge,
    /// Where the rows of the deleted data files are now.
    StandIns,
    /// Those of these rows that are not in the table, as Parquet.
    Rows,
}

impl ErasureFile {
    fn ending(self) -> &'static str {
        match self {
            Self::Purge => ".purge",
            Self::StandIns => ".stand-ins",
            Self::Rows => ".scrubbed",
        }
    }

    /// A file's kind and its erasure's commit, if it is one of these.
    pub fn of(file: &Object) -> Option<(Self, u64)> {
        let name = file.place.name();
        let kind = [Self::Purge, Self::StandIns, Self::Rows].into_iter().find(|kind| name.ends_with(kind.ending()))?;
        Some((kind, name.split_once('-')?.0.parse().ok()?))
    }

    /// Whether a file only serves the commits before `first_kept`.
    pub fn is_expired(file: &Object, first_kept: u64) -> bool {
        Self::of(file).is_some_and(|(kind, version)| kind != Self::Purge && version <= first_kept)
    }
}

impl State {
    /// Oldest first.
    pub fn erasures(&self, table: &StorePath) -> Result<Vec<Erasure>> {
        let lines = self.erasures.read(table)?;
        let entries = serde_json::Deserializer::from_slice(&lines).into_iter().collect::<Result<_, _>>();
        entries.map_err(|error| Error::refused(format!("the erasures of {table} cannot be read: {error}")))
    }

    pub fn record_erasure(&mut self, erasure: &Erasure) -> Result<()> {
        self.erasures.append(&serde_json::to_vec(erasure).map_err(Error::internal)?);
        self.erasures.append(b"\n");
        Ok(())
    }

    /// Takes over what no rollback or rebuild undoes.
    pub fn keep_erasures_of(&mut self, other: &Self) {
        self.erased_in = other.erased_in;
        self.erased_keys.clone_from(&other.erased_keys);
        self.erasures.clone_from(&other.erasures);
        self.erasure_salt = other.erasure_salt;
        self.masks.clone_from(&other.masks);
        self.mask_key.clone_from(&other.mask_key);
    }

    /// Refuses a time of which `keep_history` has left only a part.
    pub fn check_horizon(&self, time: Micros) -> Result<()> {
        match self.horizon.filter(|horizon| time < *horizon) {
            Some(horizon) => {
                Err(Error::refused(format!("`keep_history` has removed the history before {}", time::text(horizon)))
                    .hint("choose that time or a later one"))
            }
            None => Ok(()),
        }
    }
}
