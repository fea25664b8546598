//! Which Delta features lakesnap can honour, and the protocol that its tables declare.

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::{DataType, Schema};
use serde::{Deserialize, Serialize};

use super::change_feed;
use super::delta_log::Metadata;
use super::properties::DELETION_VECTORS;
use crate::model::{Error, Result};

/// What each writer version below 7 adds to those before it.
const LEGACY_WRITER_FEATURES: [(u32, &str); 7] = [
    (2, "appendOnly"),
    (2, "invariants"),
    (3, "checkConstraints"),
    (4, "changeDataFeed"),
    (4, "generatedColumns"),
    (5, "columnMapping"),
    (6, "identityColumns"),
];

/// Features that are harmless while no property or column turns them on, or that lakesnap implements.
const KNOWN_FEATURES: [&str; 22] = [
    "allowColumnDefaults",
    "appendOnly",
    "changeDataFeed",
    "checkConstraints",
    "checkpointProtection",
    "clustering",
    "columnMapping",
    "deletionVectors",
    "domainMetadata",
    "generatedColumns",
    "identityColumns",
    "inCommitTimestamp",
    "invariants",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantShredding",
    "variantShredding-preview",
    "variantType",
    "variantType-preview",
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
    /// This protocol, raised to cover what a table uses.
    pub fn covering(mut self, metadata: &Metadata, schema: &Schema) -> Self {
        if schema.flattened_fields().iter().any(|field| matches!(field.data_type(), DataType::Timestamp(_, None))) {
            self.add_reader_feature("timestampNtz");
        }
        if is_on(&metadata.configuration, DELETION_VECTORS) {
            self.add_reader_feature("deletionVectors");
        }
        if is_on(&metadata.configuration, change_feed::PROPERTY) {
            match &mut self.writer_features {
                Some(features) => _ = features.insert("changeDataFeed".to_owned()),
                None => self.min_writer_version = self.min_writer_version.max(4),
            }
        }
        self
    }

    /// The lists must also name every feature that the old version numbers stood for.
    fn add_reader_feature(&mut self, feature: &str) {
        let writers = self.writer_features.get_or_insert_default();
        if self.min_writer_version < 7 {
            let implied = LEGACY_WRITER_FEATURES.iter().filter(|(version, _)| *version <= self.min_writer_version);
            writers.extend(implied.map(|(_, name)| (*name).to_owned()));
        }
        let implied = (self.min_reader_version == 2).then_some("columnMapping");
        for name in implied.into_iter().chain([feature]) {
            writers.insert(name.to_owned());
            self.reader_features.get_or_insert_default().insert(name.to_owned());
        }
        self.min_reader_version = 3;
        self.min_writer_version = 7;
    }
}

pub fn is_on(properties: &BTreeMap<String, String>, key: &str) -> bool {
    properties.get(key).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// `way_out` is what follows the table's name in Spark's `ALTER TABLE`.
fn unsupported(what: impl std::fmt::Display, way_out: Option<String>) -> Error {
    let fix = match way_out {
        Some(clause) => format!("turn it off, as with Spark's `ALTER TABLE ... {clause}`"),
        None => "go back to the commit before it with Spark's `RESTORE`, or `import` the history into a new table"
            .to_owned(),
    };
    Error::refused(format!("lakesnap cannot honour {what}")).hint(format_args!("nothing was written; {fix}"))
}

fn dropping(feature: &str) -> Option<String> {
    Some(format!("DROP FEATURE {feature}"))
}

/// Refuses properties that oblige a writer to do something that lakesnap does not.
fn check_stored_properties(properties: &BTreeMap<String, String>) -> Result<()> {
    let obliges = |key: &str, value: &str| match key.to_lowercase().as_str() {
        "delta.columnmapping.mode" => value != "none",
        "delta.appendonly" => value != "false",
        "delta.enablechangedatafeed" | "delta.enabledeletionvectors" | "delta.enableexpiredlogcleanup" => false,
        "delta.enableincommittimestamps" | "delta.enabletypewidening" | "delta.enablevariantshredding" => false,
        key if key.starts_with("delta.enable") => value != "false",
        key => ["delta.constraints.", "delta.feature."].iter().any(|prefix| key.starts_with(prefix)),
    };
    match properties.iter().find(|(key, value)| obliges(key, &value.to_lowercase())) {
        Some((key, _)) => {
            let clause = match key.strip_prefix("delta.constraints.") {
                Some(name) => format!("DROP CONSTRAINT {name}"),
                None => format!("UNSET TBLPROPERTIES ('{key}')"),
            };
            Err(unsupported(format_args!("the table property `{key}`"), Some(clause)))
        }
        None => Ok(()),
    }
}

pub fn check_readable(metadata: &Metadata) -> Result<()> {
    if !metadata.partition_columns.is_empty() {
        return Err(unsupported("partition columns", None));
    }
    match metadata.configuration.get("delta.columnMapping.mode") {
        Some(mode) if mode != "none" => Err(unsupported("column mapping", dropping("columnMapping"))),
        _ => Ok(()),
    }
}

pub fn check_writable(protocol: &Protocol, metadata: &Metadata) -> Result<()> {
    if protocol.min_writer_version > 7 {
        return Err(unsupported(format_args!("Delta writer version {}", protocol.min_writer_version), None));
    }
    if let Some(feature) = protocol.writer_features.iter().flatten().find(|f| !KNOWN_FEATURES.contains(&f.as_str())) {
        return Err(unsupported(format_args!("the Delta feature `{feature}`"), dropping(feature)));
    }
    if metadata.schema_string.contains("\"delta.typeChanges\":") {
        return Err(unsupported("a column whose type was widened in place", dropping("typeWidening")));
    }
    let column_rules = ["delta.invariants", "delta.generationExpression", "delta.identity.start", "CURRENT_DEFAULT"];
    if let Some(rule) = column_rules.iter().find(|rule| metadata.schema_string.contains(&format!("\"{rule}\":"))) {
        return Err(unsupported(format_args!("a column's `{rule}`"), None));
    }
    let others = metadata.configuration.iter().filter(|(key, _)| !key.starts_with("lakesnap."));
    check_stored_properties(&others.map(|(key, value)| (key.clone(), value.clone())).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_raised_protocol_lists_what_its_old_versions_implied() {
        let raised = |protocol| {
            let mut protocol: Protocol = serde_json::from_value(protocol).unwrap();
            protocol.add_reader_feature("timestampNtz");
            let protocol = json!(protocol);
            (protocol["readerFeatures"].clone(), protocol["writerFeatures"].clone())
        };
        let (readers, writers) = raised(json!({"minReaderVersion": 1, "minWriterVersion": 4}));
        assert_eq!(readers, json!(["timestampNtz"]));
        let implied = ["appendOnly", "changeDataFeed", "checkConstraints", "generatedColumns", "invariants"];
        assert_eq!(writers, json!([&implied[..], &["timestampNtz"]].concat()));

        let (readers, writers) =
            raised(json!({"minReaderVersion": 2, "minWriterVersion": 7, "writerFeatures": ["columnMapping"]}));
        assert_eq!(readers, json!(["columnMapping", "timestampNtz"]));
        assert_eq!(writers, readers);
    }
}
