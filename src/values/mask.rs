//! `mask: hmac`: a value's HMAC-SHA256, in hex.

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringViewBuilder};
use arrow::datatypes::DataType;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::placeholder::{PLACEHOLDER, placeholders};
use super::{cast, json_text};
use crate::model::{Error, Result};

pub const KEY_VARIABLE: &str = "LAKESNAP_MASK_KEY";
const DIGITS: usize = 64;

#[derive(Clone)]
pub struct MaskKey(Hmac<Sha256>);

impl MaskKey {
    pub fn from_environment() -> Result<Self> {
        let key = std::env::var_os(KEY_VARIABLE).filter(|key| !key.is_empty()).ok_or_else(|| {
            Error::refused(format!("`mask: hmac` needs a key, and `{KEY_VARIABLE}` is not set"))
                .hint("nothing was written; set it to the table's key, or for a new table to a long random text that you keep")
        })?;
        Hmac::new_from_slice(key.as_bytes()).map(Self).map_err(Error::internal)
    }

    /// The key, provided that it is the one that a table has this `fingerprint` of.
    pub fn matching(fingerprint: Option<&str>) -> Result<Self> {
        let key = Self::from_environment()?;
        if fingerprint.is_some_and(|stored| stored != key.fingerprint()) {
            return Err(Error::refused(format!("`{KEY_VARIABLE}` is not the key that the table was masked with"))
                .hint("nothing was written; set that key, or start a new table under another `alias`"));
        }
        Ok(key)
    }

    /// Tells two keys apart, and reveals neither. No text has these bytes, so it is no value's hash.
    pub fn fingerprint(&self) -> String {
        hex::encode(&self.0.clone().chain_update(b"\xfflakesnap").finalize().into_bytes()[..8])
    }

    /// Hashes the text of each value of a storable type. NULL stays NULL.
    ///
    /// So that another type of the same values gives the same hashes, numbers have no trailing zeros and JSON has sorted keys.
    pub fn hash(&self, values: &ArrayRef) -> Result<ArrayRef> {
        let texts = match values.data_type() {
            DataType::BinaryView => values.clone(),
            _ => cast::lossless(values, &DataType::Utf8View, chrono_tz::UTC)
                .map(|texts| json_text::canonical(&texts))
                .map_err(|_| Error::refused("a value of a masked column has no text"))?,
        };
        let texts = arrow::compute::cast(&texts, &DataType::BinaryView)?;
        let is_number = values.data_type().is_numeric();
        let left_out = placeholders(values);
        let mut hashes = StringViewBuilder::with_capacity(values.len());
        let mut digits = [0; DIGITS];
        for (row, text) in texts.as_binary_view().iter().enumerate() {
            match text {
                None => hashes.append_null(),
                // The value that it stands for is filled in later.
                Some(_) if left_out.binary_search(&row).is_ok() => hashes.append_value(PLACEHOLDER),
                Some(text) => {
                    let text = if is_number { without_trailing_zeros(text) } else { text };
                    let hash = self.0.clone().chain_update(text).finalize().into_bytes();
                    hex::encode_to_slice(hash, &mut digits).map_err(Error::internal)?;
                    hashes.append_value(str::from_utf8(&digits).map_err(Error::internal)?);
                }
            }
        }
        Ok(Arc::new(hashes.finish()))
    }
}

/// `1.5` for `1.50`, and `2` for `2.0`.
pub fn without_trailing_zeros(number: &[u8]) -> &[u8] {
    match str::from_utf8(number) {
        Ok(text) if text.contains('.') && !text.contains('e') => {
            text.trim_end_matches('0').trim_end_matches('.').as_bytes()
        }
        _ => number,
    }
}

pub fn looks_hashed(text: &str) -> bool {
    text.len() == DIGITS && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
