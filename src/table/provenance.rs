//! What the ledger records of an extract so that it can be undone, and recognised when it is met again.

use arrow::datatypes::Schema;
use serde::{Deserialize, Serialize};

use super::{Contents, SourceDelivery, SourceTypes, schema};
use crate::model::{Mask, Micros, Result, Rules, normal_name};
use crate::values::column_notes::{ColumnNotes, is_untyped};
use crate::values::types;

/// Format 1 recorded none of this.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    /// How many notes it added to the journal of edits. A change log adds none, and goes by the times of its events.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) notes: Option<usize>,
    /// The table before it, if it changed any of that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) before: Option<Box<Shape>>,
    pub(crate) rows: usize,
    /// A hash of its files' paths, sizes and ETags.
    #[serde(rename = "identity")]
    pub(crate) etag_hash: String,
    /// A hash of its files' names and sizes.
    pub(crate) names_hash: String,
    /// A hash of its files' bytes on disk, or of their ETags in an object store.
    pub(crate) content_hash: String,
    /// How each source's extract arrived.
    pub(crate) sources: Vec<SourceDelivery>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) earliest_event: Option<Micros>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) latest_event: Option<Micros>,
}

/// A table's columns and rules, which few extracts change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// As Delta writes it.
    schema: String,
    pub rules: Rules,
    timezone: Option<chrono_tz::Tz>,
    has_mixed_times: bool,
    absent_columns: Vec<String>,
    possible_renames: Vec<(String, String)>,
    source_types: SourceTypes,
}

impl Shape {
    pub fn of(contents: &Contents) -> Result<Self> {
        let state = &contents.state;
        Ok(Self {
            schema: schema::to_delta(&contents.schema)?,
            rules: state.rules.clone(),
            timezone: state.timezone,
            has_mixed_times: state.has_mixed_times,
            absent_columns: state.absent_columns.clone(),
            possible_renames: state.possible_renames.clone(),
            source_types: state.source_types.clone(),
        })
    }

    /// Gives `contents` this shape. Its files must then be made to fit.
    pub fn restore(self, contents: &mut Contents) -> Result<()> {
        // A mask covers the whole history, whenever it was added.
        let masks = &contents.state.masks;
        let mask_of = |name: &str| masks.get(&normal_name(name)).map(|stored| stored.mask);
        let then = schema::from_delta(&self.schema)?;
        let then = then.fields().iter().filter(|field| {
            mask_of(field.name()) != Some(Mask::Drop) || contents.schema.index_of(field.name()).is_ok()
        });
        let then = Schema::new(then.cloned().collect::<Vec<_>>());
        let now = types::positions(contents.schema.fields());
        // Columns that an alias has joined cannot be parted again, and the rules name the one that is left.
        if then.fields().iter().any(|field| !now.contains_key(field.name().as_str())) {
            return Ok(());
        }
        // These would be printed otherwise than the extracts spell them if they became text again.
        let fields = then.fields().iter().map(|field| {
            let now = &contents.schema.fields()[now[field.name().as_str()]];
            let had_empty_parts = ColumnNotes::of(field).seen.is_some() && !is_untyped(field);
            let is_hashed = mask_of(field.name()).is_some();
            if ColumnNotes::of(now).was_text || had_empty_parts || is_hashed { now } else { field }.clone()
        });
        let schema = Schema::new(fields.collect::<Vec<_>>());
        drop(now);
        contents.schema = schema.into();
        let state = &mut contents.state;
        // Open versions keep the mark that they have now.
        state.rules = Rules { valid_to_current: state.rules.valid_to_current, ..self.rules };
        state.timezone = self.timezone;
        state.has_mixed_times = self.has_mixed_times;
        state.absent_columns = self.absent_columns;
        state.possible_renames = self.possible_renames;
        state.source_types = self.source_types;
        Ok(())
    }
}
