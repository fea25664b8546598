//! Which Delta features lakesnap can honour, and the protocol that its tables declare.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::log::Metadata;
use crate::model::{Error, Result};

pub const DELETION_VECTORS_PROPERTY: &str = "delta.enableDeletionVectors";

/// Features that are harmless while no property or column turns them on, or that lakesnap implements.
const KNOWN_FEATURES: [&str; 13] = [
    "appendOnly",
    "changeDataFeed",
    "checkConstraints",
    "columnMapping",
    "deletionVectors",
    "domainMetadata",
    "generatedColumns",
    "identityColumns",
    "invariants",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Protocol {
    min_reader_version: u32,
    min_writer_version: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reader_features: Option<BTreeSet<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    writer_features: Option<BTreeSet<String>>,
}

impl Default for Protocol {
    /// What every reader opens.
    fn default() -> Self {
        Self { min_reader_version: 1, min_writer_version: 2, reader_features: None, writer_features: None }
    }
}

impl Protocol {
    /// This protocol, raised to cover what `metadata` uses.
    pub fn covering(mut self, metadata: &Metadata) -> Self {
        let has_ntz = metadata.schema_string.contains(r#"ype":"timestamp_ntz""#);
        let has_masks = metadata.configuration.get(DELETION_VECTORS_PROPERTY).is_some_and(|value| value == "true");
        for (feature, _) in [("timestampNtz", has_ntz), ("deletionVectors", has_masks)].iter().filter(|(_, used)| *used)
        {
            self.reader_features.get_or_insert_default().insert((*feature).to_owned());
            let implied = || ["appendOnly", "invariants"].map(str::to_owned).into();
            self.writer_features.get_or_insert_with(implied).insert((*feature).to_owned());
            (self.min_reader_version, self.min_writer_version) = (3, 7);
        }
        self
    }
}

fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::refused(format!("lakesnap cannot honour {what}")).hint(
        "nothing was written; turn it off with the engine that turned it on, or take it out of `table_properties`",
    )
}

/// Refuses properties that oblige a writer to do something that lakesnap does not.
pub fn check_properties(properties: &BTreeMap<String, String>) -> Result<()> {
    let obliges = |key: &str, value: &str| match key.to_lowercase().as_str() {
        "delta.columnmapping.mode" => value != "none",
        "delta.appendonly" => value != "false",
        "delta.enabledeletionvectors" | "delta.enableexpiredlogcleanup" => false,
        key if key.starts_with("delta.enable") => value != "false",
        key => ["delta.constraints.", "delta.feature.", "lakesnap."].iter().any(|prefix| key.starts_with(prefix)),
    };
    match properties.iter().find(|(key, value)| obliges(key, &value.to_lowercase())) {
        Some((key, _)) => Err(unsupported(format_args!("the table property `{key}`"))),
        None => Ok(()),
    }
}

pub fn check_readable(metadata: &Metadata) -> Result<()> {
    if !metadata.partition_columns.is_empty() {
        return Err(unsupported("partition columns"));
    }
    match metadata.configuration.get("delta.columnMapping.mode") {
        Some(mode) if mode != "none" => Err(unsupported("column mapping")),
        _ => Ok(()),
    }
}

pub fn check_writable(protocol: &Protocol, metadata: &Metadata) -> Result<()> {
    if protocol.min_writer_version > 7 {
        return Err(unsupported(format_args!("Delta writer version {}", protocol.min_writer_version)));
    }
    if let Some(feature) = protocol.writer_features.iter().flatten().find(|f| !KNOWN_FEATURES.contains(&f.as_str())) {
        return Err(unsupported(format_args!("the Delta feature `{feature}`")));
    }
    let column_rules = ["delta.invariants", "delta.generationExpression", "delta.identity.start"];
    if let Some(rule) = column_rules.iter().find(|rule| metadata.schema_string.contains(&format!("\"{rule}\":"))) {
        return Err(unsupported(format_args!("a column's `{rule}`")));
    }
    let others = metadata.configuration.iter().filter(|(key, _)| !key.starts_with("lakesnap."));
    check_properties(&others.map(|(key, value)| (key.clone(), value.clone())).collect())
}
