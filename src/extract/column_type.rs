//! Settling one column's type over all the parts of an extract, and checking that every value fits it.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use indexmap::IndexSet;
use itertools::Itertools;

use super::column_conversion::ColumnConversion;
use super::column_names::Expected;
use super::part::{Column, Part, Values};
use super::read_context::ReadContext;
use super::stored_values::{self, TextAs};
use super::text::quoted;
use super::type_inference::{MAX_FIELDS, TypeInference};
use crate::model::{Error, ErrorKind, HIDDEN, Result, same_name};
use crate::parallel::in_parallel;
use crate::values::cast::always_fits;
use crate::values::column_notes::ColumnNotes;
use crate::values::seen::Seen;
use crate::values::times::DateOrder;
use crate::values::types::{is_text, leaves, names_zone, storable, type_name, widen};

/// What the parts hold of one column.
pub struct Found {
    pub expected: Arc<Expected>,
    pub required: bool,
    /// No file has it, and the source's `columns` do.
    pub is_only_listed: bool,
    is_key: bool,
    shows_zone: bool,
    /// The types of the parts in which it has one.
    types: IndexSet<DataType>,
    /// Of the parts in which it is cells.
    inference: TypeInference,
    /// Gathered only until it is whole, and not at all where the table's column is.
    seen: Option<Seen>,
    notes: ColumnNotes,
    /// The decimal separator that a file has shown.
    separator: Option<char>,
}

impl Found {
    pub fn new(expected: &Arc<Expected>, context: &ReadContext) -> Self {
        let is_settled = expected.declared.is_some() || expected.known.is_some() && expected.notes.seen.is_none();
        let mut notes = expected.notes.clone();
        // An option overrules what the table has learnt.
        notes.date_order.take_if(|_| context.options.date_format.is_some());
        notes.decimal_separator.take_if(|_| context.options.decimal_separator.is_some());
        Self {
            expected: expected.clone(),
            required: false,
            is_only_listed: true,
            is_key: context.reading.is_key(&expected.name),
            shows_zone: false,
            types: IndexSet::new(),
            inference: TypeInference::Blank,
            seen: (!is_settled).then_some(Seen::Nothing),
            notes,
            separator: None,
        }
    }

    pub fn add(&mut self, part: &Part, column: &Column) -> Result<()> {
        self.required |= !column.optional;
        self.is_only_listed &= matches!(&column.values, Values::Constant(value) if value.is_null(0));
        self.shows_zone |= column.shows_offset.unwrap_or(matches!(column.data_type(), DataType::Timestamp(_, Some(_))));
        self.notes.add_meaning(&column.expected.notes);
        if part.origin.shows_separator {
            self.separator = Some(part.origin.text_format.decimal_separator.into());
        }
        if let Some(seen) = self.seen.as_mut().filter(|seen| **seen != Seen::Values && part.rows > 0) {
            *seen = std::mem::take(seen).or(&part.seen(column)?);
        }
        match &column.inference {
            Some(inference) => {
                let merged = std::mem::take(&mut self.inference).merge(inference);
                self.inference = if self.is_key { merged.into_spelt() } else { merged };
            }
            None if column.data_type().is_null() || self.types.contains(column.data_type()) => {}
            None => _ = self.types.insert(column.data_type().clone()),
        }
        Ok(())
    }

    pub fn is_blank(&self) -> bool {
        self.types.is_empty() && self.inference.is_blank()
    }

    /// The order of day and month that the table has learnt, or else that a value shows.
    pub fn date_order(&self) -> Option<DateOrder> {
        self.notes.date_order.or(self.inference.date_order())
    }

    /// How many Parquet columns a guess at its type would take.
    pub fn guessed_leaves(&self) -> usize {
        if self.types.is_empty() { leaves(&self.inference.data_type()) } else { 0 }
    }

    /// Its field in the table from now on, and how it is read.
    pub fn settle(
        &self,
        parts: &[Part],
        shared_order: Option<DateOrder>,
        context: &ReadContext,
    ) -> Result<(Field, ColumnConversion)> {
        let name = &self.expected.name;
        let within = |error: Error| match error.kind {
            ErrorKind::Refused => error.within(format_args!("column `{name}`")),
            _ => error,
        };
        let mut notes = self.notes.clone();
        let mut candidates = self.candidates().map_err(within)?;
        if let Some(data_type) = self.type_for_stored_text(parts, &mut notes, context)? {
            candidates.insert(0, data_type);
        }
        let is_dates = matches!(self.inference.data_type(), DataType::Date32 | DataType::Timestamp(..));
        let settled_order = self.date_order().or(shared_order.filter(|_| is_dates));
        let either = (is_dates && self.inference.suits_any_date_order()).then_some(DateOrder::DayFirst);
        let conversion = |data_type| ColumnConversion {
            name: name.clone(),
            key: self.expected.key.clone(),
            data_type,
            declared: self.expected.declared.is_some() || notes.was_text,
            date_order: self.date_order().or(either).or(settled_order),
            has_zone: self.has_zone(context),
            mask_key: context.mask_key.clone().filter(|_| self.expected.mask.is_some()),
            hides_values: context.reading.hides_values || self.expected.mask.is_some(),
        };
        let target = self.first_that_fits(candidates.into_iter().map(conversion), parts, is_dates, context)?;

        let data_type = &target.data_type;
        if self.expected.data_type().is_none() && is_text(data_type) {
            target.strays(parts).into_iter().for_each(|warning| context.warn(warning));
        }
        let has_two_readings = is_dates && either.is_none();
        notes.date_order =
            settled_order.filter(|_| data_type.is_temporal() && (has_two_readings || self.date_order().is_some()));
        let has_fractions = data_type.is_numeric() && !data_type.is_integer();
        notes.decimal_separator = self.separator.or(notes.decimal_separator).filter(|_| has_fractions);
        let seen = self.seen.clone().map(|seen| seen.or(notes.seen.as_ref().unwrap_or(&Seen::Nothing)));
        notes.seen = seen.map(|seen| seen.within(data_type)).filter(|seen| !seen.is_whole());
        Ok((notes.into_field(name, target.stored_type().clone()), target))
    }

    fn has_zone(&self, context: &ReadContext) -> Option<bool> {
        let mut declared = context.source.columns.iter().filter(|column| same_name(&column.name, &self.expected.name));
        match declared.find_map(|column| column.data_type.as_deref()) {
            _ if context.options.timezone.is_some_and(|zone| zone != chrono_tz::UTC) => Some(true),
            Some(name) => names_zone(name),
            None => self.shows_zone.then_some(true),
        }
    }

    /// The types to try, best first.
    fn candidates(&self) -> Result<Vec<DataType>> {
        if let Some(declared) = &self.expected.declared {
            return Ok(vec![declared.clone()]);
        }
        let known = self.expected.known.as_ref();
        let mut types: Vec<_> = self.types.iter().filter(|found| Some(*found) != known).map(storable).try_collect()?;
        if let Some(known) = known {
            return self.changes_of(known, &types);
        }
        // Writers give a column of NULLs any type at all, and following them would rewrite the table.
        let stored = self.expected.stored.clone().filter(|_| self.seen == Some(Seen::Nothing));
        types.extend((!self.inference.is_blank()).then(|| self.inference.data_type()));
        let widest = types.iter().cloned().map(Some).reduce(|a, b| widen(&a?, &b?)).flatten();
        let others = types.into_iter().filter(|found| !is_text(found));
        Ok(stored.into_iter().chain(widest).chain(others).chain([DataType::Utf8View]).unique().collect())
    }

    /// The `known` type if it may do, and then what it may become, given the other `types` of the parts.
    fn changes_of(&self, known: &DataType, types: &[DataType]) -> Result<Vec<DataType>> {
        let mut known = known.clone();
        if let Some((before, now)) = self.notes.seen.as_ref().zip(self.seen.as_ref()) {
            let guessed = self.inference.data_type();
            known = before.adopt(&known, &guessed, &self.inference.seen());
            known = types.iter().fold(known, |known, found| before.adopt(&known, found, now));
        }
        let wider = types.iter().fold(known.clone(), |wider, found| widen(&wider, found).unwrap_or(wider));
        // Floats are often integers with a NULL among them, and cells may only spell the known type longer.
        let may_fit = wider.is_floating() || wider == known;
        let wider = self.inference.widened(&wider);
        if self.types.is_empty() && leaves(&wider) > self.expected.known.as_ref().map_or(0, leaves).max(MAX_FIELDS) {
            return Err(Error::refused(format!("its objects have had more than {MAX_FIELDS} distinct keys, which is the limit"))
                .hint("nothing was written; give it `data_type: string` under the source's `columns`, to keep it as JSON text"));
        }
        if is_text(&wider) {
            return Ok(vec![wider]);
        }
        let float = types.iter().filter(|found| found.is_floating()).max().cloned();
        let float = float.or(self.inference.is_floating().then_some(DataType::Float64));
        let float = float.filter(|_| known.is_numeric() && !wider.is_floating() && !self.is_key);
        Ok(may_fit.then_some(known).into_iter().chain(float).chain([wider]).unique().collect())
    }

    /// The type that a typed file gives a column of text, if the stored values have it too and print otherwise.
    fn type_for_stored_text(
        &self,
        parts: &[Part],
        notes: &mut ColumnNotes,
        context: &ReadContext,
    ) -> Result<Option<DataType>> {
        let is_guessed_text = self.expected.stored.as_ref().is_some_and(is_text) && self.seen.is_none();
        // Integers have one spelling. Another, such as `007`, is a code, and so is a UUID.
        let may_differ = |found: &&DataType| !found.is_integer() && !matches!(found, DataType::FixedSizeBinary(16));
        let found = self.types.iter().filter(|found| !is_text(found)).exactly_one().ok().filter(may_differ);
        let found = found.filter(|_| is_guessed_text && self.expected.declared.is_none() && !self.is_key);
        let Some(data_type) = found.and_then(|found| storable(found).ok()).filter(|found| !is_text(found)) else {
            return Ok(None);
        };
        let kind = type_name(&data_type);
        if notes.stays_text_beside.as_ref() == Some(&kind) {
            return Ok(None);
        }
        let mut seen = parts.iter().filter_map(|part| Some(part.seen(part.column(&self.expected.key)?)));
        if seen.all(|seen| seen == Ok(Seen::Nothing)) {
            return Ok(None);
        }
        let name = &self.expected.name;
        match stored_values::text_as(&data_type, name, context.text_format(), context.reading)? {
            TextAs::OtherSpelling => {
                notes.was_text = true;
                notes.stays_text_beside = None;
                return Ok(Some(data_type));
            }
            TextAs::SameSpelling => {}
            TextAs::Misfit(value) => context.warn(format!(
                "column `{name}` now arrives as {kind}, and stays text because the table holds {}; a value that is now spelt \
                 otherwise counts as changed",
                if context.reading.hides_values { HIDDEN.to_owned() } else { quoted(&value) }
            )),
        }
        notes.stays_text_beside = Some(kind);
        Ok(None)
    }

    fn first_that_fits(
        &self,
        targets: impl Iterator<Item = ColumnConversion>,
        parts: &[Part],
        is_dates: bool,
        context: &ReadContext,
    ) -> Result<ColumnConversion> {
        let name = &self.expected.name;
        let known = self.expected.known.as_ref().filter(|_| self.expected.declared.is_none());
        let mut refused = None;
        for target in targets {
            let may_round = target.data_type.is_floating()
                && known.is_some_and(|known| known.is_numeric() && !always_fits(known, &target.data_type));
            if may_round && !stored_values::survive_as(&target.data_type, name, context.reading)? {
                continue;
            }
            // Dates in doubt are refused, where other values would fall back to text.
            let in_doubt = is_dates && target.date_order.is_none();
            let is_own_order = self.inference.date_order().is_none_or(|own| Some(own) == target.date_order);
            let inferred = !in_doubt && is_own_order && self.inference.data_type() == target.data_type;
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
        if known.is_some_and(DataType::is_integer) {
            let text = ColumnConversion { data_type: DataType::Utf8View, ..target.clone() };
            let unhashed = ColumnConversion { mask_key: None, ..text.clone() };
            if in_parallel(&parts, |part| unhashed.has_digit_code(part))?.contains(&true) {
                return Ok(text);
            }
        }
        in_parallel(parts, |part| target.culprit(part).map_or(Ok(()), Err))?;
        Err(error)
    }
}
