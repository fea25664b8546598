//! What a table's erasures and masks mean for the extract that is being applied.

use itertools::Itertools;

use super::Merge;
use crate::commands::snapshot::{definition, masks, renames};
use crate::engine::erasure::void_columns;
use crate::engine::{CompiledRules, ErasedKeys};
use crate::extract::{self, Extract, Reading};
use crate::history::relations::Pick;
use crate::model::{Error, Result, Source};
use crate::table::ErasureKind;
use crate::values::text_format::TextFormat;
use crate::values::types;

impl Merge<'_> {
    pub(super) fn erased_keys(&self, kind: ErasureKind, compiled: &CompiledRules) -> Result<ErasedKeys> {
        let mut text_format = TextFormat::in_zone(self.zone);
        if let Some(source) = definition::leaves(&self.snapshot.input).0.first() {
            text_format.date_format.clone_from(&source.options.date_format);
            text_format.timestamp_format.clone_from(&source.options.timestamp_format);
        }
        let erasures = self.erasures.iter().filter(|erasure| erasure.kind == kind);
        ErasedKeys::new(erasures, compiled, &self.contents().state, text_format)
    }

    /// Keeps erased columns NULL, and refuses a mask that hides what the rules need.
    pub(super) fn redact(&self, extract: &mut Extract, compiled: &CompiledRules) -> Result<()> {
        masks::check_settings(compiled, |name| extract.is_hashed(name))?;
        let erased = self.erased_keys(ErasureKind::Columns, compiled)?;
        if erased.is_empty() {
            return Ok(());
        }
        let names = self.erasures.iter().flat_map(|erasure| &erasure.columns).unique();
        let position = |name: &String| {
            let spellings = renames::spellings(self.snapshot, name);
            spellings.iter().find_map(|name| types::find_field(extract.schema().fields(), name))
        };
        let positions: hashbrown::HashMap<_, _> =
            names.filter_map(|name| Some((name.as_str(), position(name)?))).collect();
        void_columns(extract, compiled, &erased, |name| positions.get(name).copied())
    }

    /// A mask under a misspelt name would leave the real column in the clear. A backfill may begin before the column did.
    pub(super) fn check_masked_columns(
        &self,
        extract: &Extract,
        source: Option<&Source>,
        reading: &Reading,
    ) -> Result<()> {
        let mut absent = extract.absent_masks().to_vec();
        if let Some(source) = source.filter(|source| source.is_series() && !absent.is_empty()) {
            let newest = extract::open(source, &Pick::default().listed(source, self.ctx)?, reading)?;
            absent.retain(|name| newest.absent_masks().contains(name));
        }
        match absent.first() {
            Some(name) => Err(Error::config(format!("`{name}` has a `mask`, and there is no such column"))
                .hint("nothing was written; correct its name, or take it out of `columns`")),
            None => Ok(()),
        }
    }
}
