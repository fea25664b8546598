//! Settling one type for each column over all the parts of an extract, and checking that every value fits it.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use super::column_conversion::ColumnConversion;
use super::column_names::Expected;
use super::part::{Column, Part};
use super::read_context::{ReadContext, too_many_columns};
use super::type_inference::{MAX_FIELDS, TypeInference};
use super::{Extract, MAX_COLUMNS};
use crate::model::{Error, ErrorKind, Event, Result};
use crate::parallel::in_parallel;
use crate::values::cast::always_fits;
use crate::values::times::DateOrder;
use crate::values::types::{UNTYPED, is_text, leaves, storable, widen};

/// What the parts hold of one column.
struct Found {
    expected: Arc<Expected>,
    /// The types of the parts in which it has one.
    types: IndexSet<DataType>,
    /// Of the parts in which it is cells.
    inference: TypeInference,
    required: bool,
}

pub fn extract(mut parts: Vec<Part>, context: &ReadContext) -> Result<Extract> {
    let found = gather(&parts)?;
    if parts.iter().all(|part| part.rows == 0) && found.iter().all(|found| !found.required) {
        return without_columns(context);
    }
    parts.retain(|part| part.rows > 0);
    parts.iter_mut().for_each(|part| part.columns.sort_unstable_by(|a, b| a.expected.key.cmp(&b.expected.key)));

    let shared_order = found.iter().filter_map(|found| found.inference.date_order()).all_equal_value().ok();
    let mut fields = Vec::new();
    let mut targets = Vec::new();
    for found in found.iter().filter(|found| found.required || !found.is_blank()) {
        let target = found.settle(&parts, shared_order)?;
        let is_new = found.expected.data_type().is_none();
        fields.push(field_of(&target.name, Some(&target.data_type).filter(|_| !(is_new && found.is_blank()))));
        if is_new
            && is_text(&target.data_type)
            && let Some(warning) = target.strays(&parts)
        {
            (context.reading.observer)(Event::Warning(warning));
        }
        targets.push(target);
    }
    let of_text = found.iter().filter(|found| found.types.is_empty()).map(|found| leaves(&found.inference.data_type()));
    if of_text.sum::<usize>() > MAX_COLUMNS {
        return Err(too_many_columns());
    }
    let unterminated = std::mem::take(&mut *context.unterminated.lock());
    Ok(Extract { schema: Arc::new(Schema::new(fields)), targets, parts, unterminated })
}

/// A file with no bytes names no columns, which is not the same as dropping them all.
fn without_columns(context: &ReadContext) -> Result<Extract> {
    let mut fields = context.reading.known.fields().to_vec();
    if fields.is_empty() {
        let declared = context.source.columns.iter().filter_map(|column| context.names.get(&column.name));
        fields.extend(declared.map(|expected| Arc::new(field_of(&expected.name, expected.data_type()))));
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
    })
}

fn field_of(name: &str, data_type: Option<&DataType>) -> Field {
    let metadata: HashMap<_, _> = data_type.is_none().then(|| (UNTYPED.into(), "true".into())).into_iter().collect();
    Field::new(name, data_type.cloned().unwrap_or(DataType::Utf8View), true).with_metadata(metadata)
}

/// The columns in the order of their first appearance.
fn gather(parts: &[Part]) -> Result<Vec<Found>> {
    let mut columns: IndexMap<&str, Found> = IndexMap::new();
    // Writers give the columns of an empty shard any type at all, so it counts only if there is nothing else.
    let any_rows = parts.iter().any(|part| part.rows > 0);
    for column in parts.iter().filter(|part| part.rows > 0 || !any_rows).flat_map(|part| &part.columns) {
        let found = columns.entry(&column.expected.key).or_insert_with(|| Found {
            expected: column.expected.clone(),
            types: IndexSet::new(),
            inference: TypeInference::Blank,
            required: false,
        });
        found.required |= !column.optional;
        match &column.inference {
            Some(inference) => found.inference = std::mem::take(&mut found.inference).merge(inference),
            None if column.data_type().is_null() || found.types.contains(column.data_type()) => {}
            None => _ = found.types.insert(column.data_type().clone()),
        }
        if columns.len() > MAX_COLUMNS {
            return Err(too_many_columns());
        }
    }
    Ok(columns.into_values().collect())
}

impl Found {
    fn is_blank(&self) -> bool {
        self.types.is_empty() && self.inference.is_blank()
    }

    /// The types to try, best first.
    fn candidates(&self) -> Result<Vec<DataType>> {
        if let Some(declared) = &self.expected.declared {
            return Ok(vec![declared.clone()]);
        }
        let known = self.expected.known.as_ref();
        let mut types: Vec<_> = self.types.iter().filter(|found| Some(*found) != known).map(storable).try_collect()?;
        if let Some(known) = known {
            let wider = types.iter().fold(known.clone(), |wider, found| widen(&wider, found).unwrap_or(wider));
            // Floats are often integers with a NULL among them, and cells may only spell the known type longer.
            let may_fit = wider.is_floating() || wider == *known;
            let wider = self.inference.widened(&wider);
            if self.types.is_empty() && leaves(&wider) > leaves(known).max(MAX_FIELDS) {
                return Err(Error::refused(format!("its objects have had more than {MAX_FIELDS} distinct keys, which is the limit"))
                    .hint("nothing was written; give it `data_type: string` under the source's `columns`, to keep it as JSON text"));
            }
            return Ok(may_fit.then(|| known.clone()).into_iter().chain([wider]).dedup().collect());
        }
        types.extend((!self.inference.is_blank()).then(|| self.inference.data_type()));
        let widest = types.iter().cloned().map(Some).reduce(|a, b| widen(&a?, &b?)).flatten();
        let others = types.into_iter().filter(|found| !is_text(found));
        Ok(widest.into_iter().chain(others).chain([DataType::Utf8View]).unique().collect())
    }

    fn settle(&self, parts: &[Part], shared_order: Option<DateOrder>) -> Result<ColumnConversion> {
        let name = &self.expected.name;
        let either = self.inference.suits_any_date_order().then_some(DateOrder::DayFirst);
        let is_dates = matches!(self.inference.data_type(), DataType::Date32 | DataType::Timestamp(..));
        let date_order = self.inference.date_order().or(either).or(shared_order).filter(|_| is_dates);
        let mut refused = None;
        for data_type in self.candidates().map_err(|error| error.within(format_args!("column `{name}`")))? {
            let key = self.expected.key.clone();
            let declared = self.expected.declared.is_some();
            let target = ColumnConversion { name: name.clone(), key, data_type, declared, date_order };
            // Dates in doubt are refused, where other values would fall back to text.
            let in_doubt = is_dates && date_order.is_none();
            let inferred = !in_doubt && self.inference.data_type() == target.data_type;
            let proven = |column: &Column| match &column.inference {
                Some(inference) if inferred || inference.is_blank() => true,
                _ => always_fits(column.data_type(), &target.data_type),
            };
            let unproven: Vec<_> = parts.iter().filter(|p| p.column(&target.key).is_some_and(|c| !proven(c))).collect();
            match in_parallel(&unproven, |part| target.check(part)).err() {
                None => return Ok(target),
                Some(error) if error.kind != ErrorKind::Refused => return Err(error),
                Some(error) => refused = Some((target, unproven, error)),
            }
            if in_doubt {
                break;
            }
        }
        let (target, parts, error) = refused.ok_or_else(|| Error::internal(format!("`{name}` has no type to try")))?;
        in_parallel(parts, |part| target.culprit(part).map_or(Ok(()), Err))?;
        Err(error)
    }
}
