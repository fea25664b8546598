//! A table's columns: which are the extract's and which are ours, and their Delta form.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringViewArray};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimestampMicrosecondType};
use delta_kernel::engine::arrow_conversion::{TryFromArrow, TryFromKernel};
use delta_kernel::schema::{StructField, StructType};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Table;
use crate::model::{Descriptions, Error, HardDeletes, Micros, Result, Rules, normal_name, same_name};
use crate::scd::could_be_cut_to;
use crate::values::types;

const COMMENT: &str = "comment";

/// Where each kind of column is in a table's schema.
#[derive(Clone, Debug)]
pub struct Layout {
    pub schema: SchemaRef,
    /// The columns that came from extracts.
    pub data: Vec<usize>,
    pub scd_id: usize,
    pub updated_at: usize,
    pub valid_from: usize,
    pub valid_to: usize,
    pub is_deleted: Option<usize>,
    pub is_current: Option<usize>,
    /// The end time of open versions, where it is not NULL.
    pub valid_to_current: Option<Micros>,
}

impl Layout {
    pub fn of(schema: &SchemaRef, rules: &Rules) -> Result<Self> {
        let find = |name: &str| types::find_field(schema.fields(), name);
        let meta = &rules.meta;
        let require = |name: &str, data_type: DataType| {
            find(name).filter(|column| *schema.field(*column).data_type() == data_type).ok_or_else(|| {
                Error::refused(format!("the table has no {} column `{name}`", types::type_name(&data_type)))
                    .hint("nothing was written; `snapshot_meta_column_names` must give the names that the table was created with")
            })
        };
        let is_data = |column: &usize| !meta.all().any(|name| same_name(name, schema.field(*column).name()));
        let current = meta.is_current.as_deref().filter(|name| find(name).is_some());
        Ok(Self {
            schema: schema.clone(),
            data: (0..schema.fields().len()).filter(is_data).collect(),
            scd_id: require(&meta.scd_id, DataType::Utf8View)?,
            updated_at: require(&meta.updated_at, types::instant())?,
            valid_from: require(&meta.valid_from, types::instant())?,
            valid_to: require(&meta.valid_to, types::instant())?,
            is_deleted: find(&meta.is_deleted).map(|_| require(&meta.is_deleted, DataType::Utf8View)).transpose()?,
            is_current: current.map(|name| require(name, DataType::Boolean)).transpose()?,
            valid_to_current: rules.valid_to_current,
        })
    }

    /// The layout of a table of these data columns. `dbt_is_deleted` stays once it is there.
    pub fn around(data: &[FieldRef], rules: &Rules, has_is_deleted: bool) -> Result<Self> {
        let meta = &rules.meta;
        if let Some(field) = data.iter().find(|field| meta.all().any(|name| same_name(name, field.name()))) {
            return Err(Error::refused(format!(
                "the extract's column `{}` has the name of a meta column",
                field.name()
            ))
            .hint("nothing was written; give the meta column another name with `snapshot_meta_column_names`"));
        }
        let types = [DataType::Utf8View, types::instant(), types::instant(), types::instant(), DataType::Utf8View];
        let count = if has_is_deleted || rules.hard_deletes == HardDeletes::NewRecord { 5 } else { 4 };
        let current = meta.is_current.as_deref().map(|name| (name, DataType::Boolean));
        let ours =
            meta.all().zip(types).take(count).chain(current).map(|(name, kind)| Arc::new(Field::new(name, kind, true)));
        Self::of(&Arc::new(Schema::new(data.iter().cloned().chain(ours).collect::<Vec<_>>())), rules)
    }

    pub fn data_schema(&self) -> Schema {
        Schema::new(self.data.iter().map(|column| self.schema.fields()[*column].clone()).collect::<Vec<_>>())
    }

    pub fn all_columns(&self) -> Vec<usize> {
        (0..self.schema.fields().len()).collect()
    }

    /// The columns that change when a version is closed, in the table's order.
    pub fn tail(&self) -> Vec<usize> {
        std::iter::once(self.valid_to).chain(self.is_current).collect()
    }

    /// The current flag of versions with these `ends`, and these values of `dbt_is_deleted`.
    pub fn current_flags(&self, ends: &ArrayRef, deletes: Option<&ArrayRef>) -> ArrayRef {
        let deletes = deletes.map(AsArray::as_string_view);
        let ends = ends.as_primitive::<TimestampMicrosecondType>().iter().enumerate();
        Arc::new(
            ends.map(|(row, end)| Some(self.end(end).is_none() && !is_tombstone(deletes, row)))
                .collect::<BooleanArray>(),
        )
    }

    /// Derives the current flag of versions in the table's columns, if it has one.
    pub fn with_current_flags(&self, versions: &RecordBatch) -> Result<RecordBatch> {
        let Some(column) = self.is_current else { return Ok(versions.clone()) };
        let mut columns = versions.columns().to_vec();
        let flags = self.current_flags(&columns[self.valid_to], self.is_deleted.map(|column| &columns[column]));
        // Of an erased version only the id is left.
        columns[column] = arrow::compute::nullif(&flags, &arrow::compute::is_null(&columns[self.valid_from])?)?;
        Ok(RecordBatch::try_new(versions.schema(), columns)?)
    }

    /// When a version ended, given its stored `dbt_valid_to`; `None` while it is open.
    #[inline]
    pub fn end(&self, valid_to: Option<Micros>) -> Option<Micros> {
        // Another engine may have rounded the time that stands for "open", and no real version ends that close to it.
        let is_open = |end: Micros, current: Micros| end == current || could_be_cut_to(current, end);
        valid_to.filter(|end| self.valid_to_current.is_none_or(|current| !is_open(*end, current)))
    }
}

/// The value of `dbt_is_deleted`, which dbt stores as text.
pub fn deleted_flag(is_deleted: bool) -> &'static str {
    if is_deleted { "True" } else { "False" }
}

/// Whether a row is a tombstone, given the table's `dbt_is_deleted`.
#[inline]
pub fn is_tombstone(flags: Option<&StringViewArray>, row: usize) -> bool {
    flags.is_some_and(|flags| flags.is_valid(row) && flags.value(row) == deleted_flag(true))
}

/// The columns that each source of a SQL snapshot has had, by the source's name, each as a Delta schema.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceTypes(BTreeMap<String, String>);

impl SourceTypes {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, source: &str) -> Result<SchemaRef> {
        self.0.get(source).map_or_else(|| Ok(Schema::empty().into()), |text| from_delta(text))
    }

    /// A column that the extract lacks keeps its type, in case it returns.
    pub fn learn(&mut self, source: &str, extract: &Schema) -> Result<()> {
        let known = self.of(source)?;
        let present = types::positions(extract.fields());
        let absent = known.fields().iter().filter(|field| !present.contains_key(field.name().as_str()));
        let all = Schema::new(extract.fields().iter().chain(absent).cloned().collect::<Vec<_>>());
        self.0.insert(source.to_owned(), to_delta(&all)?);
        Ok(())
    }
}

pub(super) fn with_comments(schema: &Schema, descriptions: &Descriptions) -> Schema {
    let commented = |field: &FieldRef| {
        let comment = descriptions.columns.get(&normal_name(field.name()));
        let mut field = field.as_ref().clone();
        field.metadata_mut().extend(comment.map(|comment| (COMMENT.to_owned(), comment.clone())));
        field
    };
    Schema::new(schema.fields().iter().map(commented).collect::<Vec<_>>())
}

impl Table {
    pub fn descriptions(&self) -> Descriptions {
        let schema: Value = serde_json::from_str(&self.metadata.schema_string).unwrap_or_default();
        let comment = |field: &Value| {
            Some((normal_name(field["name"].as_str()?), field["metadata"][COMMENT].as_str()?.to_owned()))
        };
        Descriptions {
            table: self.metadata.rest.get("description").and_then(Value::as_str).map(str::to_owned),
            columns: schema["fields"].as_array().into_iter().flatten().filter_map(comment).collect(),
        }
    }
}

/// A column in the JSON of Delta and Spark, without our notes on it.
pub fn delta_field(field: &Field) -> Result<String> {
    let field =
        StructField::try_from_arrow(&field.clone().with_metadata(Default::default())).map_err(Error::internal)?;
    serde_json::to_string(&field).map_err(Error::internal)
}

pub(super) fn to_delta(schema: &Schema) -> Result<String> {
    let delta = StructType::try_from_arrow(schema)
        .map_err(|error| Error::refused(format!("Delta Lake cannot hold these columns: {error}")))?;
    serde_json::to_string(&delta).map_err(Error::internal)
}

pub(super) fn from_delta(text: &str) -> Result<SchemaRef> {
    let unreadable =
        |error: &dyn std::fmt::Display| Error::refused(format!("the table's schema cannot be read: {error}"));
    let delta: StructType = serde_json::from_str(text).map_err(|error| unreadable(&error))?;
    let schema = Schema::try_from_kernel(&delta).map_err(|error| unreadable(&error))?;
    let fields = schema.fields().iter().map(|field| {
        let mut field = field.as_ref().clone().with_nullable(true).with_data_type(types::as_stored(field.data_type())?);
        // A comment is no part of a column's shape, and each commit puts it back.
        field.metadata_mut().remove(COMMENT);
        Ok(field)
    });
    Ok(Arc::new(Schema::new(fields.collect::<Result<Vec<_>>>()?)))
}
