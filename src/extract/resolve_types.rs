//! Making one extract of all its parts: its columns, and a type for each.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use indexmap::IndexMap;
use itertools::Itertools;

use super::column_type::Found;
use super::part::Part;
use super::read_context::{ReadContext, too_many_columns};
use super::{Extract, MAX_COLUMNS, masks};
use crate::model::{Error, Mask, Result, nearest};
use crate::values::column_notes::ColumnNotes;
use crate::values::seen::Seen;

pub fn extract(mut parts: Vec<Part>, context: &ReadContext) -> Result<Extract> {
    let mut found = gather(&parts, context)?;
    if parts.iter().all(|part| part.rows == 0) && found.iter().all(|found| !found.required) {
        return without_columns(context);
    }
    check_declared(&found, context)?;
    let absent_masks = masks::check_absent(&found, context)?;
    found.retain(|found| found.expected.mask != Some(Mask::Drop));
    parts.retain(|part| part.rows > 0);
    parts.iter_mut().for_each(|part| part.columns.sort_unstable_by(|a, b| a.expected.key.cmp(&b.expected.key)));

    let shared_order = found.iter().filter_map(Found::date_order).all_equal_value().ok();
    let mut fields = Vec::new();
    let mut targets = Vec::new();
    for found in found.iter().filter(|found| found.required || !found.is_blank()) {
        let (field, target) = found.settle(&parts, shared_order, context)?;
        fields.push(field);
        targets.push(target);
    }
    if found.iter().map(Found::guessed_leaves).sum::<usize>() > MAX_COLUMNS {
        return Err(too_many_columns());
    }
    let unterminated = std::mem::take(&mut *context.unterminated.lock());
    Ok(Extract { schema: Arc::new(Schema::new(fields)), targets, parts, unterminated, absent_masks })
}

/// A `data_type` under a misspelt name would leave the real column's type to a guess.
fn check_declared(found: &[Found], context: &ReadContext) -> Result<()> {
    let declared = context.source.columns.iter().filter_map(|column| context.names.get(&column.name));
    for expected in
        declared.filter(|expected| expected.declared.is_some() && expected.stored.is_none() && expected.mask.is_none())
    {
        let name = &expected.name;
        let others = found.iter().filter(|other| other.expected.declared.is_none());
        let near = || nearest(name, others.map(|other| other.expected.name.as_str()));
        match found.iter().find(|found| found.expected.key == expected.key) {
            None => {
                let fix = near().map_or_else(|| "correct its name".to_owned(), |near| format!("name it `{near}`"));
                return Err(Error::config(format!("`{name}` has a `data_type`, and there is no such column"))
                    .hint(format_args!("nothing was written; {fix}, or take it out of `columns`")));
            }
            // JSON writers leave out NULLs, so there it may yet come.
            Some(found) if found.is_only_listed => near().into_iter().for_each(|near| {
                context.warn(format!("`{name}` has a `data_type`, and no record has it; did you mean `{near}`?"));
            }),
            Some(_) => {}
        }
    }
    Ok(())
}

/// A file with no bytes names no columns, which is not the same as dropping them all.
fn without_columns(context: &ReadContext) -> Result<Extract> {
    let mut fields = context.reading.known.fields().to_vec();
    if fields.is_empty() {
        let declared = context.source.columns.iter().filter_map(|column| context.names.get(&column.name));
        fields.extend(declared.filter_map(|expected| match expected.mask {
            Some(Mask::Drop) => None,
            Some(Mask::Hmac) => Some(Arc::new(field_of(&expected.name, Some(&DataType::Utf8View)))),
            None => Some(Arc::new(field_of(&expected.name, expected.data_type()))),
        }));
    }
    if fields.is_empty() {
        return Err(Error::refused("it is empty, and names no columns").hint(
            "nothing was written; wait for an extract with rows and `skip` this one, or list the source's `columns`",
        ));
    }
    Ok(Extract {
        schema: Arc::new(Schema::new(fields)),
        targets: Vec::new(),
        parts: Vec::new(),
        unterminated: Vec::new(),
        absent_masks: Vec::new(),
    })
}

fn field_of(name: &str, data_type: Option<&DataType>) -> Field {
    let notes = ColumnNotes { seen: data_type.is_none().then_some(Seen::Nothing), ..ColumnNotes::default() };
    notes.into_field(name, data_type.cloned().unwrap_or(DataType::Utf8View))
}

/// The columns in the order of their first appearance.
fn gather(parts: &[Part], context: &ReadContext) -> Result<Vec<Found>> {
    let mut columns: IndexMap<&str, Found> = IndexMap::new();
    // Writers give the columns of an empty shard any type at all, so it counts only if there is nothing else.
    let any_rows = parts.iter().any(|part| part.rows > 0);
    for part in parts.iter().filter(|part| part.rows > 0 || !any_rows) {
        for column in &part.columns {
            let found = columns.entry(&column.expected.key).or_insert_with(|| Found::new(&column.expected, context));
            found.add(part, column)?;
        }
        if columns.len() > MAX_COLUMNS {
            return Err(too_many_columns());
        }
    }
    Ok(columns.into_values().collect())
}
