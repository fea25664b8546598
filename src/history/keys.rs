//! A table's key, and the values of it that a user names: `1042`, or `sku=A7,region=eu`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, Scalar, StringViewArray, make_comparator};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::not_distinct;
use arrow::compute::kernels::zip::zip;
use arrow::compute::{SortOptions, is_not_null, nullif};
use arrow::datatypes::{DataType, Field, Schema};
use itertools::Itertools;

use crate::model::{Error, Mask, Result, Rules, normal_name, same_name};
use crate::sql::Expression;
use crate::table::Contents;
use crate::values::column_notes::ColumnNotes;
use crate::values::mask::{MaskKey, looks_hashed};
use crate::values::text_format::TextFormat;
use crate::values::{cast, types};

/// Computes the parts of `unique_key` from stored rows.
pub struct KeyParts {
    parts: Vec<Expression>,
    columns: Vec<usize>,
}

impl KeyParts {
    pub fn new(rules: &Rules, schema: &Schema) -> Result<Self> {
        // A key cannot read the clock, so any time will do.
        let parts: Vec<_> =
            rules.unique_key.iter().map(|part| Expression::compile(part, schema, &rules.sql, 0)).try_collect()?;
        let inputs = parts.iter().flat_map(|part| part.inputs.fields()).map(|field| schema.index_of(field.name()));
        Ok(Self { columns: inputs.process_results(|columns| columns.unique().collect())?, parts })
    }

    /// The columns of the schema that the key reads.
    pub fn columns(&self) -> &[usize] {
        &self.columns
    }

    /// The parts of each row's key, from a batch that has those columns.
    pub fn of(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        self.parts.iter().map(|part| part.evaluate(batch)).collect()
    }
}

/// The keys that a user named.
pub struct SelectedKeys {
    parts: KeyParts,
    /// For each part that is a plain column, its position in the table.
    plain_columns: Vec<Option<usize>>,
    /// Each key as it was written, and one value for each of its parts.
    keys: Vec<(String, Vec<ArrayRef>)>,
}

impl SelectedKeys {
    pub fn parse(texts: &[String], contents: &Contents) -> Result<Self> {
        let names = &contents.state.rules.unique_key;
        let schema = &contents.schema;
        let parts = KeyParts::new(&contents.state.rules, schema)?;
        let typed = |(value, part): (Option<&str>, &Expression)| {
            let text: ArrayRef = Arc::new(StringViewArray::from(vec![value]));
            let computed = || Field::new(&part.name, part.data_type.clone(), true);
            let field = schema.field_with_name(&part.name).map_or_else(|_| computed(), Clone::clone);
            stored_forms(&text, &field, contents)
        };
        let mut keys = Vec::new();
        for text in texts {
            let forms: Vec<_> = split(text, names)?.into_iter().zip(&parts.parts).map(typed).try_collect()?;
            keys.extend(forms.into_iter().multi_cartesian_product().map(|key| (text.clone(), key)));
        }
        Ok(Self { keys, parts, plain_columns: plain_columns(contents) })
    }

    /// The key of a batch's one row, if it has the columns that the table's key reads, with values that fit them.
    pub fn of_row(row: &RecordBatch, contents: &Contents) -> Option<Self> {
        let parts = KeyParts::new(&contents.state.rules, &contents.schema).ok()?;
        let schema = contents.schema.project(parts.columns()).ok()?;
        let zone = contents.state.timezone.unwrap_or(chrono_tz::UTC);
        let values = schema.fields().iter().map(|field| {
            let column = types::find_field(row.schema_ref().fields(), field.name())?;
            cast::lossless(row.column(column), field.data_type(), zone).ok()
        });
        let values = values.collect::<Option<_>>()?;
        let key = parts.of(&RecordBatch::try_new(schema.into(), values).ok()?).ok()?;
        Some(Self { keys: vec![(String::new(), key)], parts, plain_columns: plain_columns(contents) })
    }

    /// For each key, one value for each of its parts.
    pub fn values(&self) -> impl Iterator<Item = &[ArrayRef]> {
        self.keys.iter().map(|(_, key)| key.as_slice())
    }

    pub fn parts(&self) -> &KeyParts {
        &self.parts
    }

    /// The table's columns that the batches below must have.
    pub fn columns(&self) -> &[usize] {
        self.parts.columns()
    }

    /// Which rows have one of the keys.
    pub fn matches(&self, batch: &RecordBatch) -> Result<BooleanBuffer> {
        let stored = self.parts.of(batch)?;
        let none = BooleanBuffer::new_unset(batch.num_rows());
        self.keys.iter().try_fold(none, |any, (_, key)| Ok(&any | &rows_with(key, &stored)?))
    }

    /// The keys, as they were written, that no row has.
    pub fn absent_from(&self, batch: &RecordBatch) -> Result<Vec<&str>> {
        let stored = self.parts.of(batch)?;
        let found = self.keys.iter().map(|(text, key)| Ok((text.as_str(), rows_with(key, &stored)?.count_set_bits())));
        let found: Vec<_> = found.collect::<Result<_>>()?;
        let forms = found.chunk_by(|a, b| a.0 == b.0);
        Ok(forms.filter(|forms| forms.iter().all(|(_, rows)| *rows == 0)).map(|forms| forms[0].0).collect())
    }

    /// Whether some key could be among rows whose columns have these lower and upper `bounds`.
    pub fn may_lie_within(&self, bounds: impl Fn(usize) -> Option<ArrayRef>) -> bool {
        let bounds = self.plain_columns.iter().map(|column| bounds((*column)?)).collect_vec();
        let may_hold = |(value, bounds): (&ArrayRef, &Option<ArrayRef>)| {
            let compare =
                bounds.as_ref().and_then(|bounds| make_comparator(value, bounds, SortOptions::default()).ok());
            value.is_null(0) || compare.is_none_or(|compare| compare(0, 0).is_ge() && compare(0, 1).is_le())
        };
        self.keys.iter().any(|(_, key)| key.iter().zip(&bounds).all(may_hold))
    }
}

pub fn is_hashed(contents: &Contents, column: &str) -> bool {
    contents.state.masks.get(&normal_name(column)).is_some_and(|stored| stored.mask == Mask::Hmac)
}

/// What a column would store of some `texts`. For a hashed one, a text may be the clear value or already its hash.
pub fn stored_forms(texts: &ArrayRef, field: &Field, contents: &Contents) -> Result<Vec<ArrayRef>> {
    let state = &contents.state;
    let notes = ColumnNotes::of(field);
    let text_format =
        TextFormat { date_order: notes.date_order, ..TextFormat::in_zone(state.timezone.unwrap_or(chrono_tz::UTC)) };
    let typed = |texts: &ArrayRef, to: &DataType| {
        let misfit = |value: &str| {
            let kind = types::type_name(to);
            Error::config(format!("`{value}` cannot be a value of `{}`, whose type is {kind}", field.name()))
        };
        let typed = cast::spelled(texts, to, &text_format).map_err(|cast_error| misfit(&cast_error.value))?;
        if typed.null_count() > texts.null_count() { Err(misfit("")) } else { Ok(typed) }
    };
    if !is_hashed(contents, field.name()) {
        return Ok(vec![typed(texts, field.data_type())?]);
    }
    let is_hash: BooleanArray =
        texts.as_string_view().iter().map(|text| Some(text.is_some_and(looks_hashed))).collect();
    let key = MaskKey::matching(state.mask_key.as_deref());
    if is_hash.true_count() + texts.null_count() == texts.len() && key.is_err() {
        return Ok(vec![texts.clone()]);
    }
    let key = key?;
    let clear_type = state.masks[&normal_name(field.name())].data_type.as_deref().map(types::parse_type).transpose()?;
    let clear = nullif(texts, &is_hash)?;
    // A type that was guessed gives way to text, so a value that does not fit it was hashed as it is spelt.
    let hashes = key.hash(&clear)?;
    let fitting =
        clear_type.map(|to| key.hash(&cast::lossless_or_null(&clear, &to, text_format.zone, drop)?)).transpose()?;
    let hashes = fitting.map_or(Ok(hashes.clone()), |fitting| zip(&is_not_null(&fitting)?, &fitting, &hashes))?;
    let mut forms = vec![zip(&is_hash, texts, &hashes)?];
    if is_hash.true_count() > 0 {
        forms.push(zip(&is_hash, &key.hash(texts)?, &hashes)?);
    }
    Ok(forms)
}

fn plain_columns(contents: &Contents) -> Vec<Option<usize>> {
    contents.state.rules.unique_key.iter().map(|name| types::find_field(contents.schema.fields(), name)).collect()
}

fn rows_with(key: &[ArrayRef], stored: &[ArrayRef]) -> Result<BooleanBuffer> {
    let rows = stored.first().map_or(0, Array::len);
    key.iter().zip(stored).try_fold(BooleanBuffer::new_set(rows), |all, (value, column)| {
        Ok(&all & not_distinct(column, &Scalar::new(value))?.values())
    })
}

/// The value of each part. A comma ends a value only where the name of another part follows.
fn split<'a>(text: &'a str, names: &[String]) -> Result<Vec<Option<&'a str>>> {
    let named_at = |start: usize| {
        let ends = text[start..].match_indices('=').map(move |(length, _)| start + length);
        ends.filter_map(|end| Some((names.iter().position(|name| same_name(name, &text[start..end]))?, end + 1))).next()
    };
    if names.len() == 1 {
        return Ok(vec![Some(&text[named_at(0).map_or(0, |(_, value)| value)..])]);
    }
    let starts = std::iter::once(0).chain(text.match_indices(',').map(|(comma, _)| comma + 1));
    let found =
        starts.filter_map(|start| Some((start, named_at(start)?))).unique_by(|(_, (part, _))| *part).collect_vec();
    if found.len() != names.len() || found[0].0 != 0 {
        let form = names.iter().map(|name| format!("{name}=VALUE")).join(",");
        return Err(Error::config(format!("`{text}` does not give every part of the table's key"))
            .hint(format!("write it as `{form}`")));
    }
    let ends = found.iter().skip(1).map(|(start, _)| start - 1).chain([text.len()]);
    let values = found.iter().zip(ends).map(|((_, (part, start)), end)| (part, &text[*start..end])).sorted();
    let value = |(_, value)| match value {
        "NULL" => None,
        "'NULL'" => Some("NULL"),
        value => Some(value),
    };
    Ok(values.map(value).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_may_hold_commas_and_equals_signs() {
        let one = ["id".to_owned()];
        let two = ["sku".to_owned(), "Sales Region".to_owned()];
        assert_eq!(split("a=b,c", &one).unwrap(), [Some("a=b,c")]);
        assert_eq!(split("ID=NULL", &one).unwrap(), [Some("NULL")]);
        assert_eq!(split("sales region=Leeds, UK,sku=a=b", &two).unwrap(), [Some("a=b"), Some("Leeds, UK")]);
        assert_eq!(split("sku=NULL,Sales Region='NULL'", &two).unwrap(), [None, Some("NULL")]);
        assert_eq!(split("sku=7", &two).unwrap_err().hint.unwrap(), "write it as `sku=VALUE,Sales Region=VALUE`");
    }
}
