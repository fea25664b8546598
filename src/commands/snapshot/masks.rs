//! Keeping a table and its config's masks in step: a new mask is applied to the stored history, as an erasure.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use itertools::Itertools;
use serde::Serialize;

use super::definition::{leaves, queries};
use crate::commands::erase::{Eraser, commit_and_purge};
use crate::context::Context;
use crate::engine::erasure::{KeyNotes, Masking, RowChange};
use crate::engine::{self, CompiledRules, ErasedKeys};
use crate::model::{ColumnSpec, Error, Input, Mask, Query, Result, Snapshot, StoredMask, normal_name};
use crate::sql;
use crate::storage::StorePath;
use crate::table::{self, Contents, Erasure, ErasureKind, State, Table, Transaction};
use crate::values::column_notes::{ColumnNotes, is_untyped};
use crate::values::mask::MaskKey;
use crate::values::text_format::TextFormat;
use crate::values::types;

/// What a run did, or would do, to put the stored history under new masks.
#[derive(Clone, Debug, Serialize)]
pub struct Masked {
    /// The columns that were dropped or hashed.
    pub columns: Vec<String>,
    /// How many versions were written anew.
    pub versions: u64,
    /// The key is among the columns, so every version has a new id.
    pub has_new_ids: bool,
}

pub fn specs(snapshot: &Snapshot) -> impl Iterator<Item = &ColumnSpec> {
    let of_sources = leaves(&snapshot.input).0.into_iter().flat_map(|source| source.masked_columns());
    of_sources.chain(&snapshot.masked_columns)
}

fn stored_columns(spec: &ColumnSpec, schema: &Schema) -> Vec<usize> {
    spec.names().filter_map(|name| types::find_field(schema.fields(), name)).unique().collect()
}

/// The key, if anything is hashed. Refuses a config under which the stored hashes would no longer match.
pub fn check(snapshot: &Snapshot, contents: &Contents) -> Result<Option<MaskKey>> {
    let is_masked = |name: &str| specs(snapshot).any(|spec| spec.names().any(|own| normal_name(own) == name));
    let hashed = contents.state.masks.iter().filter(|(_, stored)| stored.mask == Mask::Hmac).map(|(name, _)| name);
    let stored = hashed.filter(|name| types::find_field(contents.schema.fields(), name).is_some()).collect_vec();
    if let Some(name) = stored.iter().find(|name| !is_masked(name)) {
        return Err(Error::refused(format!(
            "the table holds `{name}` under `mask: hmac`, and the config no longer has that"
        ))
        .hint("nothing was written; put the mask back, or start a new table under another `alias`"));
    }
    let hashes = specs(snapshot).any(|spec| spec.mask == Some(Mask::Hmac));
    hashes.then(|| MaskKey::matching(contents.state.mask_key.as_deref())).transpose()
}

/// A mask must not hide what decides when a version starts or ends.
pub fn check_settings(compiled: &CompiledRules, is_hashed: impl Fn(&str) -> bool) -> Result<()> {
    let names = compiled.layout.schema.fields().iter().map(|field| field.name()).filter(|name| is_hashed(name));
    match names.filter_map(|name| Some((name, compiled.setting_that_reads(name)?))).next() {
        Some((name, setting)) => Err(needed_by(name, setting)),
        None => Ok(()),
    }
}

fn needed_by(name: &str, setting: &str) -> Error {
    Error::config(format!("`{name}` cannot have this `mask`, since {setting} reads it")).hint(
        "nothing was written; take the mask out. If that setting has just changed, run once without the mask first",
    )
}

/// Records that the history, which has this `schema`, is under the config's masks and no others.
pub fn record(snapshot: &Snapshot, schema: &Schema, state: &mut State, key: Option<&MaskKey>) {
    let masks = std::mem::take(&mut state.masks);
    for (spec, mask) in specs(snapshot).filter_map(|spec| Some((spec, spec.mask?))) {
        let data_type = spec.data_type.clone().or_else(|| spec.stored_mask(&masks)?.data_type.clone());
        let stored = stored_columns(spec, schema).into_iter().map(|column| schema.field(column).name());
        for name in stored.chain([&spec.name]).map(|name| normal_name(name)) {
            state.masks.insert(name, StoredMask { mask, data_type: data_type.clone() });
        }
    }
    state.mask_key = state.mask_key.take().or(key.map(MaskKey::fingerprint));
}

/// The masks that the stored history is not under yet.
struct NewMasks {
    /// All the names of their columns, which the files of earlier commits may have.
    names: Vec<String>,
    /// Positions in the table.
    dropped: Vec<usize>,
    hashed: Vec<usize>,
    key: Option<MaskKey>,
}

impl NewMasks {
    fn find(snapshot: &Snapshot, contents: &Contents) -> Result<Option<Self>> {
        let masks = &contents.state.masks;
        let mut new =
            Self { names: Vec::new(), dropped: Vec::new(), hashed: Vec::new(), key: check(snapshot, contents)? };
        for spec in specs(snapshot) {
            let is_new = spec.stored_mask(masks).map(|stored| stored.mask) != spec.mask;
            let is_behind_sql = matches!(snapshot.input, Input::Query(_)) && !snapshot.masked_columns.contains(spec);
            let mask_of = |column: &usize| {
                masks.get(&normal_name(contents.schema.field(*column).name())).map(|stored| stored.mask)
            };
            let mut columns = stored_columns(spec, &contents.schema);
            // Once SQL has been run under a source's mask, a column of that name is whatever the SQL makes it.
            columns.retain(|column| mask_of(column) != spec.mask && (is_new || !is_behind_sql));
            if is_new && is_behind_sql {
                check_passed_through(snapshot, spec, !columns.is_empty())?;
            }
            if is_new {
                new.names.extend(spec.names().cloned());
            }
            new.names.extend(columns.iter().map(|column| contents.schema.field(*column).name().clone()));
            if spec.mask == Some(Mask::Drop) { &mut new.dropped } else { &mut new.hashed }.extend(columns);
        }
        Ok((!new.names.is_empty()).then_some(new))
    }

    /// The table's columns and state afterwards, with its files as they are.
    fn contents_after(
        &self,
        snapshot: &Snapshot,
        before: &CompiledRules,
        contents: &Contents,
        place: &StorePath,
    ) -> Result<Contents> {
        let fields = contents.schema.fields();
        let is = |columns: &[usize], name: &str| columns.iter().any(|column| fields[*column].name() == name);
        check_settings(before, |name| is(&self.hashed, name) || is(&self.dropped, name))?;
        if let Some(field) =
            before.key.iter().flat_map(|part| part.inputs.fields()).find(|field| is(&self.dropped, field.name()))
        {
            return Err(needed_by(field.name(), "`unique_key`"));
        }
        let mut after = contents.clone();
        let state = &mut after.state;
        engine::upgrade_erased_keys(state, contents, place)?;
        let kept = fields.iter().filter(|field| !is(&self.dropped, field.name())).map(|field| {
            if !is(&self.hashed, field.name()) {
                return field.clone();
            }
            let is_typed = !types::is_text(field.data_type()) && !is_untyped(field);
            let data_type = is_typed.then(|| types::type_name(field.data_type()));
            state.masks.insert(normal_name(field.name()), StoredMask { mask: Mask::Hmac, data_type });
            Arc::new(ColumnNotes { seen: None, ..ColumnNotes::of(field) }.into_field(field.name(), DataType::Utf8View))
        });
        after.schema = Schema::new(kept.collect_vec()).into();
        record(snapshot, &contents.schema, state, self.key.as_ref());
        state.absent_columns.retain(|name| !is(&self.dropped, name));
        state.possible_renames.retain(|(old, new)| !is(&self.dropped, old) && !is(&self.dropped, new));
        Ok(after)
    }

    /// With a `table`, all its files are searched and the erasure is recorded. Without one it is a dry run.
    fn apply(
        self,
        snapshot: &Snapshot,
        transaction: &mut Transaction,
        table: Option<&Table>,
        erasure: Erasure,
        ctx: &Context,
    ) -> Result<Option<Masked>> {
        let place = transaction.place().clone();
        let contents = transaction.contents.clone();
        let before = CompiledRules::for_table(&contents)?;
        let mut next = self.contents_after(snapshot, &before, &contents, &place)?;
        let after = CompiledRules::for_table(&next)?;
        ErasedKeys::new(next.state.erasures(&place)?.iter(), &after, &next.state, TextFormat::default())?;
        let name = |column: &usize| contents.schema.field(*column).name().clone();
        let columns = self.dropped.iter().chain(&self.hashed).sorted().map(name).collect_vec();
        let mut masking = Masking::new([&before, &after], self.names.clone(), self.key.map(|key| (key, self.hashed)));
        let has_new_ids = masking.changes_ids();
        if has_new_ids {
            let scratch = ctx.scratch();
            let mut notes = KeyNotes::dropping_all(&next.state, &before, &place)?;
            masking.follow_keys(&table::open_each(&contents.files, |file| before.open(file, &scratch))?, &mut notes)?;
            notes.apply(&mut next.state, &before, &place, transaction.output()?)?;
        }

        let eraser = match table {
            Some(table) => Eraser::of_table(table, &before, &masking, !columns.is_empty(), ctx)?,
            None => Eraser::of_contents(&contents, &before, &masking, ctx)?.0,
        };
        if !eraser.has_found && columns.is_empty() {
            return Ok(None);
        }
        transaction.contents = next;
        let named = if columns.is_empty() { self.names } else { columns.clone() };
        let erasure = Erasure { kind: ErasureKind::Masks, columns: named.clone(), ..erasure };
        eraser.replace_files(transaction, &after, &erasure)?;
        let masked = Masked { columns: named, versions: eraser.versions(), has_new_ids };
        if table.is_some() {
            let kept = before.layout.all_columns().iter().map(name).filter(|name| !columns.contains(name)).collect();
            eraser.conclude(transaction, erasure, kept)?;
        }
        Ok(Some(masked))
    }
}

/// The stored values can follow a source's new mask only where the SQL has passed its column on as it is.
fn check_passed_through(snapshot: &Snapshot, spec: &ColumnSpec, is_stored: bool) -> Result<()> {
    let Input::Query(query) = &snapshot.input else { return Ok(()) };
    let (sources, tables) = leaves(&snapshot.input);
    let name = &spec.name;
    let uses = |query: &&Query| {
        query.template.is_some()
            || spec.names().any(|name| sql::computes_with(&query.sql, query.settings.dialect, name))
    };
    let is_used = queries(query).iter().any(uses);
    if !is_used && (!is_stored || sources.len() + tables.len() == 1) {
        return Ok(());
    }
    Err(Error::refused(format!("`{name}` has got a `mask` in its source, and the table does not show what its SQL made of that column"))
        .hint("nothing was written; move the mask to the snapshot's `columns`, for each column of the SELECT that holds those values"))
}

/// Applies new masks to a table in a commit of their own, which does not wait for an extract.
pub fn commit_new(snapshot: &Snapshot, place: &StorePath, ctx: &Context) -> Result<Option<Masked>> {
    if specs(snapshot).next().is_none() || table::latest_in_log(place)?.is_none() {
        return Ok(None);
    }
    let prepare = |table: &Table, erasure| {
        let Some(new) = NewMasks::find(snapshot, &table.contents)? else { return Ok((None, None)) };
        let mut transaction = Transaction::update(table.clone(), ctx.now)?;
        let masked = new.apply(snapshot, &mut transaction, Some(table), erasure, ctx)?;
        let transaction = masked.is_some().then_some(transaction);
        Ok((masked, transaction))
    };
    Ok(commit_and_purge(place, false, ctx, prepare)?.0)
}

/// Applies new masks to the contents of a dry run.
pub fn try_new(snapshot: &Snapshot, transaction: &mut Transaction, ctx: &Context) -> Result<Option<Masked>> {
    if transaction.contents.schema.fields().is_empty() {
        return Ok(None);
    }
    let erasure = Erasure { id: uuid::Uuid::new_v4(), ..Erasure::default() };
    NewMasks::find(snapshot, &transaction.contents)?
        .map_or(Ok(None), |new| new.apply(snapshot, transaction, None, erasure, ctx))
}
