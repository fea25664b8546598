//! The keys that a request names: as arguments, in a file, or by what their versions hold.

use std::io::Read;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch, prep_null_mask_filter};
use arrow::datatypes::{DataType, Schema};
use itertools::Itertools;

use super::Request;
use crate::context::Context;
use crate::engine::erasure::KeySet;
use crate::extract::{self, Reading};
use crate::history::Rows;
use crate::history::keys::{KeyParts, SelectedKeys, is_hashed, stored_forms};
use crate::history::relations::Pick;
use crate::history::version_scan::{Filter, Versions};
use crate::model::{Error, FileFormat, Location, Result, Source, counted};
use crate::sql::Expression;
use crate::table::Contents;
use crate::values::types;

/// The rows of a file of keys, as text. It may be any file that could be an extract.
pub fn read_key_file(location: Location, ctx: &Context) -> Result<RecordBatch> {
    read(Source { location, ..Source::default() }, ctx)
}

/// Like [`read_key_file`], for CSV that comes through a pipe.
pub fn read_key_stream(label: &str, mut stream: impl Read, ctx: &Context) -> Result<RecordBatch> {
    let (_guard, folder) = ctx.temporary_folder()?;
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).map_err(|error| Error::storage(format!("cannot read {label}: {error}")))?;
    let file = folder.join("keys");
    file.put_new(bytes.into())?;
    let mut source = Source { location: Location::new(file.to_string()), ..Source::default() };
    source.options.file_format = Some(FileFormat::Csv);
    read(source, ctx).map_err(|mut error| {
        error.message = error.message.replace(&file.to_string(), label);
        error
    })
}

fn read(source: Source, ctx: &Context) -> Result<RecordBatch> {
    let known = Schema::empty();
    let scratch = ctx.scratch();
    let reading = Reading { is_all_text: true, ..Reading::new(&known, &scratch, &ctx.observer) };
    let extract = extract::open(&source, &Pick::default().listed(&source, ctx)?, &reading)?;
    let parts = (0..extract.parts().len()).map(|part| extract.read(part, &extract.all_columns(), None));
    let batches: Vec<_> = parts.flatten_ok().map(Result::flatten).try_collect()?;
    let rows = concat_batches(extract.schema(), &batches)?;
    let is_filled = |row: usize| rows.columns().iter().any(|cells| !is_blank(cells, row));
    Ok(filter_record_batch(&rows, &(0..rows.num_rows()).map(|row| Some(is_filled(row))).collect())?)
}

fn is_blank(cells: &ArrayRef, row: usize) -> bool {
    cells.is_null(row) || cells.as_string_view_opt().is_some_and(|cells| cells.value(row).trim().is_empty())
}

pub fn choose(request: &Request, contents: &Contents, ctx: &Context) -> Result<KeySet> {
    let mut keys = KeySet::default();
    let named = SelectedKeys::parse(&request.keys, contents)?;
    named.values().try_for_each(|key| keys.add(key))?;
    if let Some(rows) = &request.key_file {
        add_from_file(&mut keys, rows, named.parts(), contents, ctx)?;
    }
    if let Some(sql) = &request.condition {
        let condition = Expression::compile(sql, &contents.schema, &contents.state.rules.sql, ctx.now)
            .map_err(|error| error.within("`--where`"))?;
        if condition.data_type != DataType::Boolean {
            let kind = types::type_name(&condition.data_type);
            return Err(Error::config(format!("`--where` gives a {kind}, and must be a condition")));
        }
        let inputs = condition.inputs.fields().iter().map(|field| field.name());
        let columns: Vec<_> = inputs.clone().map(|name| contents.schema.index_of(name)).try_collect()?;
        add_matching(&mut keys, &columns, named.parts(), contents, ctx, |rows| {
            let passes = condition.evaluate(rows)?;
            Ok(if passes.null_count() > 0 {
                prep_null_mask_filter(passes.as_boolean())
            } else {
                passes.as_boolean().clone()
            })
        })?;
        if let Some(name) = inputs.into_iter().find(|name| is_hashed(contents, name) && keys.iter().len() == 0) {
            return Err(Error::refused(format!("`--where` matches no version, and sees only the hashes of `{name}`"))
                .hint(format_args!("give its clear values in a file with the header `{name}`, with `--keys-from`")));
        }
    }
    Ok(keys)
}

/// A file that has the key's columns gives the keys. Any other picks the keys of which a version has one of its rows' values.
fn add_from_file(
    keys: &mut KeySet,
    rows: &RecordBatch,
    parts: &KeyParts,
    contents: &Contents,
    ctx: &Context,
) -> Result<()> {
    let table = contents.schema.fields();
    let header = rows.schema_ref().fields();
    let cells_of =
        |column: usize| types::find_field(header, table[column].name()).map(|position| rows.column(position));
    let has_key = parts.columns().iter().all(|column| cells_of(*column).is_some());
    let in_table = header.iter().map(|field| types::find_field(table, field.name())).collect::<Option<Vec<_>>>();
    let Some(columns) = has_key.then(|| parts.columns().to_vec()).or(in_table) else {
        let key = parts.columns().iter().map(|column| table[*column].name()).join(",");
        return Err(Error::config(
            "the header of `--keys-from` has neither the table's key, nor only columns of the table",
        )
        .hint(format_args!("nothing was erased; make its first line `{key}`")));
    };
    let cells = columns.iter().filter_map(|column| cells_of(*column)).collect_vec();
    // NULL can be a part of a key. As a value to look for, it would pick every row that lacks one.
    let is_incomplete = |row: &usize| match has_key {
        true => cells.iter().all(|cells| is_blank(cells, *row)),
        false => cells.iter().any(|cells| is_blank(cells, *row)),
    };
    let incomplete = (0..rows.num_rows()).filter(is_incomplete).count();
    if incomplete > 0 {
        let names = columns.iter().map(|column| table[*column].name()).join("` or `");
        return Err(Error::refused(format!("`--keys-from` has {} with no `{names}`", counted(incomplete, "row")))
            .hint("nothing was erased; fill it in, or take the row out"));
    }
    let forms = columns.iter().zip(cells).map(|(column, cells)| stored_forms(cells, &table[*column], contents));
    let forms = forms.collect::<Result<Vec<_>>>().map_err(|error| error.within("`--keys-from`"))?;
    let mut wanted = KeySet::default();
    for values in forms.into_iter().multi_cartesian_product() {
        match has_key {
            true => keys.add(&parts.of(&RecordBatch::try_new(contents.schema.project(&columns)?.into(), values)?)?)?,
            false => wanted.add(&values)?,
        }
    }
    if has_key {
        return Ok(());
    }
    add_matching(keys, &columns, parts, contents, ctx, |rows| wanted.contains(&rows.columns()[..columns.len()]))
}

/// Adds the key of each version that passes a `test`, whose batches start with the `columns`.
fn add_matching(
    keys: &mut KeySet,
    columns: &[usize],
    parts: &KeyParts,
    contents: &Contents,
    ctx: &Context,
    test: impl Fn(&RecordBatch) -> Result<BooleanArray>,
) -> Result<()> {
    let columns = columns.iter().chain(parts.columns()).copied().unique().collect_vec();
    let versions = Versions::scan(&Arc::new(contents.clone()), Filter::All, &columns, &ctx.scratch())?;
    for batch in Rows::all_of(versions, ctx).batches {
        let batch = batch?;
        keys.add(&parts.of(&filter_record_batch(&batch, &test(&batch)?)?)?)?;
    }
    Ok(())
}
