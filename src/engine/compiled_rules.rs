//! A snapshot's rules, compiled against its table's columns.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, TimestampMicrosecondArray};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Schema};
use itertools::Itertools;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::key::{self, EncodedKeys};
use crate::columnar::fingerprint;
use crate::model::{
    Error, ExtractKind, Micros, OverwriteCols, Result, Rules, Strategy, nearest, normal_name, same_name,
};
use crate::sql::{Expression, no_column};
use crate::storage::Scratch;
use crate::table::{Contents, DataFile, FileEntry, Layout};
use crate::values::column_notes::ColumnNotes;
use crate::values::{json_text, millisecond_times, types};

pub struct CompiledRules {
    pub layout: Layout,
    pub key: Vec<Expression>,
    pub updated_at: Option<Expression>,
    /// What a fingerprint covers.
    pub checked: Vec<Expression>,
    /// The columns of `overwrite_cols`.
    pub overwritten: Vec<String>,
    pub first_valid_from: Option<Expression>,
    pub deleted_when: Option<Expression>,
    pub scope: Vec<Expression>,
    /// `sequence_by` and then `deduplicate_by`, with the latest or preferred row first.
    pub order: Vec<(Expression, SortOptions)>,
    /// Identifies the `order`.
    pub order_digest: u128,
    /// Whether data files carry fingerprints.
    pub stores_fingerprints: bool,
    /// Whether fingerprints take times to the millisecond, because another engine has cut the stored ones.
    pub cuts_times: bool,
    /// Where times without a zone are.
    pub zone: chrono_tz::Tz,
    /// What `now()` is.
    pub now: Micros,
    /// Whether an extract may lack named columns other than the key's, as one of key-only deletes does.
    may_be_sparse: bool,
    checks_all: bool,
    /// The columns whose text is compared as JSON.
    json_columns: HashSet<String>,
}

impl CompiledRules {
    /// Compiles only the key, for commands that read no extract.
    pub fn for_stored(layout: &Layout, rules: &Rules) -> Result<Self> {
        let rules = Rules {
            updated_at: None,
            deleted_when: None,
            delete_scope: Vec::new(),
            deduplicate_by: None,
            sequence_by: Vec::new(),
            first_valid_from: None,
            ..rules.clone()
        };
        // A mask may have dropped a column that was checked.
        Self::new(layout, &rules, chrono_tz::UTC, 0).or_else(|_| {
            Self::new(
                layout,
                &Rules { check_cols: None, check_exclude_cols: Vec::new(), overwrite_cols: None, ..rules },
                chrono_tz::UTC,
                0,
            )
        })
    }

    /// Compiles all of a table's own rules if its columns allow that, and else the key.
    pub fn for_table(contents: &Contents) -> Result<Self> {
        let state = &contents.state;
        let layout = contents.layout()?;
        let zone = state.timezone.unwrap_or(chrono_tz::UTC);
        let compiled =
            Self::new(&layout, &state.rules, zone, 0).or_else(|_| Self::for_stored(&layout, &state.rules))?;
        Ok(Self { zone, cuts_times: state.has_cut_times, ..compiled })
    }

    pub fn new(layout: &Layout, rules: &Rules, zone: chrono_tz::Tz, now: Micros) -> Result<Self> {
        let data = layout.data_schema();
        let one = |setting: &str, text: &String| {
            Expression::compile(text, &data, &rules.sql, now).map_err(|error| error.within(format_args!("`{setting}`")))
        };
        let all =
            |setting: &str, texts: &[String]| texts.iter().map(|text| one(setting, text)).collect::<Result<Vec<_>>>();
        let listed = match &rules.overwrite_cols {
            Some(OverwriteCols::Listed(names)) => listed_columns(names, &data)?,
            _ => Vec::new(),
        };
        let checked = match &rules.check_cols {
            Some(listed) => all("check_cols", listed)?,
            None => {
                // A recipe lists columns that only some writers add. A near miss is a misspelling.
                let names = || data.fields().iter().map(|field| field.name().as_str());
                let is_absent = |name: &&String| nearest(name, names()).is_none();
                let excluded = rules.check_exclude_cols.iter().filter(|name| !is_absent(name)).cloned().collect_vec();
                let excluded = all("check_exclude_cols", &excluded)?;
                let is_checked = |column: &usize| {
                    let field = data.field(*column);
                    !listed.contains(field.name())
                        && !ColumnNotes::of(field).is_unchecked
                        && !excluded.iter().any(|e| same_name(&e.name, field.name()))
                };
                (0..data.fields().len())
                    .filter(is_checked)
                    .map(|column| Expression::column(&data, column))
                    .try_collect()?
            }
        };
        let order = rules
            .deduplicate_by
            .as_ref()
            .map(|text| Expression::compile_order(text, &data, &rules.sql, now))
            .transpose();
        let latest_first = SortOptions { descending: true, nulls_first: false };
        let sequence = all("sequence_by", &rules.sequence_by)?.into_iter().map(|term| (term, latest_first));
        let order =
            sequence.chain(order.map_err(|error| error.within("`deduplicate_by`"))?.unwrap_or_default()).collect_vec();
        let terms = order.iter().map(|(term, options)| format!("{} {}", normal_name(&term.name), options.descending));
        let mut compiled = Self {
            overwritten: listed,
            first_valid_from: rules.first_valid_from.as_ref().map(|text| one("first_valid_from", text)).transpose()?,
            order_digest: xxh3_128(terms.collect_vec().join(",").as_bytes()),
            layout: layout.clone(),
            key: all("unique_key", &rules.unique_key)?,
            updated_at: rules.updated_at.as_ref().map(|text| one("updated_at", text)).transpose()?,
            json_columns: data
                .fields()
                .iter()
                .filter(|field| ColumnNotes::of(field).is_json)
                .map(|field| field.name().clone())
                .collect(),
            checked: checked.into_iter().unique_by(|expression| expression.name.clone()).collect(),
            deleted_when: rules.deleted_when.as_ref().map(|text| one("deleted_when", text)).transpose()?,
            scope: all("delete_scope", &rules.delete_scope)?,
            order,
            stores_fingerprints: rules.strategy == Strategy::Check || rules.extract == ExtractKind::Changes,
            cuts_times: false,
            zone,
            now,
            may_be_sparse: rules.deleted_when.is_some() && rules.extract != ExtractKind::Full,
            checks_all: rules.check_cols.is_none(),
        };
        compiled.settle_overwritten(rules)?;
        compiled.check_types().map(|()| compiled)
    }

    /// A column that decides a change cannot be overwritten.
    fn settle_overwritten(&mut self, rules: &Rules) -> Result<()> {
        if rules.overwrite_cols.is_none() {
            return Ok(());
        }
        let (setting, compared) = match rules.strategy {
            Strategy::Check => ("check_cols", self.checked.as_slice()),
            Strategy::Timestamp => ("updated_at", self.updated_at.as_slice()),
        };
        let reads = |expressions: &[Expression], name: &str| {
            expressions.iter().any(|found| found.inputs.index_of(name).is_ok())
        };
        let decided_by = |name: &str| {
            let settings = [("unique_key", self.key.as_slice()), (setting, compared)];
            settings.into_iter().find_map(|(setting, expressions)| reads(expressions, name).then_some(setting))
        };
        if let Some((name, setting)) = self.overwritten.iter().find_map(|name| Some((name, decided_by(name)?))) {
            return Err(Error::config(format!("`{name}` is under `overwrite_cols`, and `{setting}` reads it"))
                .hint("take it out of one of the two"));
        }
        if rules.overwrite_cols == Some(OverwriteCols::All) {
            let names = self.layout.data.iter().map(|column| self.layout.schema.field(*column).name());
            self.overwritten = names.filter(|name| decided_by(name).is_none()).cloned().collect();
        }
        Ok(())
    }

    /// The ids of versions of these `rows` that have these `starts`.
    pub fn ids(&self, rows: &RecordBatch, starts: &TimestampMicrosecondArray) -> Result<ArrayRef> {
        let mut keys = EncodedKeys::default();
        self.keys(rows, &mut keys)?;
        Ok(Arc::new(super::write::ids((0..rows.num_rows()).map(|row| (keys.get(row), starts.value(row))))?))
    }

    /// The columns of these names, as fingerprints see them.
    pub fn as_compared(&self, names: &[String], columns: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
        let respelt = |(name, values): (&String, &ArrayRef)| {
            (name.clone(), if self.json_columns.contains(name) { json_text::canonical(values) } else { values.clone() })
        };
        let batch = RecordBatch::try_from_iter(names.iter().zip(columns).map(respelt))?;
        Ok(if self.cuts_times { millisecond_times::cut(&batch)? } else { batch }.columns().to_vec())
    }

    fn check_types(&self) -> Result<()> {
        let wrong = |setting: &str, part: &Expression, wanted: &str| {
            let name = &part.name;
            let kind = types::type_name(&part.data_type);
            Err(Error::config(format!("`{setting}`: `{name}` is a {kind}, and must be {wanted}")))
        };
        if let Some(part) = self.key.iter().chain(&self.scope).find(|part| part.data_type.is_nested()) {
            let example = match &part.data_type {
                DataType::Struct(fields) => {
                    format!("[{}]", fields.iter().map(|f| format!("{}.{}", part.name, f.name())).join(", "))
                }
                _ => format!("{}[1]", part.name),
            };
            let refusal = wrong("unique_key", part, "a plain value");
            return refusal.map_err(|error: Error| {
                error.hint(format_args!("name the values inside it, as in `unique_key: {example}`"))
            });
        }
        if let Some(part) = self.key.iter().chain(&self.checked).find(|part| part.reads_clock) {
            return Err(Error::config(format!(
                "`{}` gives another value on every run, so it cannot be a key or be checked",
                part.name
            )));
        }
        match &self.deleted_when {
            Some(condition) if !matches!(condition.data_type, DataType::Boolean | DataType::Utf8View) => {
                wrong("deleted_when", condition, "a condition")
            }
            _ => Ok(()),
        }
    }

    /// What is evaluated on an extract's rows, apart from fingerprints.
    pub fn on_extract(&self) -> impl Iterator<Item = &Expression> {
        let order = self.order.iter().map(|(expression, _)| expression);
        self.key
            .iter()
            .chain(&self.updated_at)
            .chain(&self.deleted_when)
            .chain(&self.scope)
            .chain(order)
            .chain(&self.first_valid_from)
    }

    /// Refuses an extract that lacks a column which the config names.
    pub fn check_extract(&self, schema: &Schema) -> Result<()> {
        let named = self.on_extract().chain(self.checked.iter().filter(|_| !self.checks_all));
        let missing = named
            .take(if self.may_be_sparse { self.key.len() } else { usize::MAX })
            .flat_map(|expression| expression.inputs.fields())
            .find(|field| schema.index_of(field.name()).is_err());
        missing.map_or(Ok(()), |field| Err(no_column(field.name(), schema)))
    }

    pub fn keys(&self, batch: &RecordBatch, keys: &mut EncodedKeys) -> Result<()> {
        keys.fill(&evaluate_all(&self.key, batch)?)
    }

    /// Whether a column is one of the key's as it stands.
    pub fn is_key(&self, name: &str) -> bool {
        self.key.iter().any(|part| part.name == name)
    }

    pub fn open(&self, file: &FileEntry, scratch: &Scratch) -> Result<DataFile> {
        let mut file = DataFile::open(file, &self.layout.schema, scratch)?;
        file.zone = self.zone;
        Ok(file)
    }

    /// The parts of `unique_key`, as normal names.
    pub fn key_names(&self) -> impl Iterator<Item = String> {
        self.key.iter().map(|part| normal_name(&part.name))
    }

    /// The setting, other than the key and `check_cols`, whose outcome depends on a column's value.
    pub fn setting_that_reads(&self, column: &str) -> Option<&'static str> {
        let reads = |expression: &Expression| types::find_field(expression.inputs.fields(), column).is_some();
        let settings = [
            ("`updated_at`", self.updated_at.iter().any(reads)),
            ("`deleted_when`", self.deleted_when.iter().any(reads)),
            ("`sequence_by` or `deduplicate_by`", self.order.iter().any(|(term, _)| reads(term))),
        ];
        settings.into_iter().find_map(|(name, reads_it)| reads_it.then_some(name))
    }

    pub fn key_digest(&self, key: &[u8]) -> u128 {
        key::digest(key, self.key.iter().map(|part| &part.data_type))
    }

    pub fn describe_key(&self, key: &[u8]) -> String {
        key::describe(key, self.key.iter().map(|part| &part.name))
    }

    /// Appends the rows' fingerprints. A column that the batch lacks counts as NULL.
    pub fn fingerprints(&self, batch: &RecordBatch, out: &mut Vec<u64>) -> Result<()> {
        match self.cuts_times {
            true => self.add_fingerprints(&millisecond_times::cut(batch)?, out),
            false => self.add_fingerprints(batch, out),
        }
    }

    /// Appends the fingerprints that the rows would have if their times were rounded to milliseconds, where that matters.
    pub fn rounded_fingerprints(&self, batch: &RecordBatch, out: &mut Vec<u64>) -> Result<()> {
        if self.cuts_times { self.add_fingerprints(&millisecond_times::rounded(batch)?, out) } else { Ok(()) }
    }

    fn add_fingerprints(&self, batch: &RecordBatch, out: &mut Vec<u64>) -> Result<()> {
        let start = out.len();
        out.resize(start + batch.num_rows(), 0);
        let positions = types::positions(batch.schema_ref().fields());
        for checked in &self.checked {
            if !checked.is_column() {
                // Letter case counts in SQL, which can hold literals.
                fingerprint::add(&mut out[start..], &checked.evaluate(batch)?, xxh3_64(checked.name.as_bytes()))?;
            } else if let Some(position) = positions.get(checked.name.as_str()) {
                let values = batch.column(*position);
                let respelt = self.json_columns.contains(&checked.name).then(|| json_text::canonical(values));
                fingerprint::add(
                    &mut out[start..],
                    respelt.as_ref().unwrap_or(values),
                    fingerprint::salt(&checked.name),
                )?;
            }
        }
        Ok(())
    }

    /// Identifies the fingerprints of a file. Columns that it lacks add nothing to them, so they are left out.
    pub fn fingerprint_definition(&self, file: Option<&DataFile>) -> u64 {
        let positions = types::positions(self.layout.schema.fields());
        let is_stored = |name: &str| positions.get(name).is_some_and(|c| file.is_none_or(|f| f.position(*c).is_some()));
        let present = self.checked.iter().filter(|checked| !checked.is_column() || is_stored(&checked.name));
        let terms = present.map(|checked| {
            let input_types = checked.inputs.fields().iter().map(|field| types::type_name(field.data_type()));
            let as_json = if self.json_columns.contains(&checked.name) { " as json" } else { "" };
            format!("{}{}:{}{as_json}", checked.name, checked.settings, input_types.sorted().join(","))
        });
        xxh3_64(terms.sorted().join("\n").as_bytes()) ^ u64::from(self.cuts_times)
    }
}

/// The table's spellings of `overwrite_cols`. One may be listed before any extract has it, but a near miss is a misspelling.
fn listed_columns(names: &[String], data: &Schema) -> Result<Vec<String>> {
    let find = |name: &String| match types::find_field(data.fields(), name) {
        Some(column) => Some(Ok(data.field(column).name().clone())),
        None => {
            let is_misspelt = same_name(name, "all")
                || nearest(name, data.fields().iter().map(|field| field.name().as_str())).is_some();
            is_misspelt.then(|| Err(no_column(name, data).within("`overwrite_cols`")))
        }
    };
    names.iter().filter_map(find).collect::<Result<Vec<_>>>().map(|found| found.into_iter().unique().collect())
}

pub fn evaluate_all(expressions: &[Expression], batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
    expressions.iter().map(|expression| expression.evaluate(batch)).collect()
}

/// The columns of `schema` that these expressions read.
pub fn inputs<'a>(expressions: impl IntoIterator<Item = &'a Expression>, schema: &Schema) -> Vec<usize> {
    let names: HashSet<_> = expressions.into_iter().flat_map(|e| e.inputs.fields()).map(|field| field.name()).collect();
    schema.fields().iter().positions(|field| names.contains(field.name())).collect()
}
