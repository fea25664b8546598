//! Numbers of rows, in a form that JSON holds compactly.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use roaring::RoaringTreemap;
use serde::{Deserialize, Deserializer, Serializer, de, ser};

pub fn serialize<S: Serializer>(rows: &RoaringTreemap, serializer: S) -> Result<S::Ok, S::Error> {
    let mut bytes = Vec::new();
    rows.serialize_into(&mut bytes).map_err(ser::Error::custom)?;
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RoaringTreemap, D::Error> {
    let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(de::Error::custom)?;
    RoaringTreemap::deserialize_from(bytes.as_slice()).map_err(de::Error::custom)
}
