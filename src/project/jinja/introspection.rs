//! What a template can ask of the tables: `run_query`, `statement`, and the adapter's columns and relations.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use arrow::util::display::array_value_to_string;
use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, from_args};
use minijinja::{ErrorKind, State, Value, context};

use super::functions::Outcome;
use super::modules::Moment;
use super::scope::{Frame, raise};
use super::values::Handle;
use crate::model::{Answer, Dialect, Error, Question, Result, same_name};

/// Nothing is run while a template is only parsed, as in dbt.
pub fn run_query(frame: &Frame, arguments: &[Value]) -> Outcome {
    let (sql,): (String,) = from_args(arguments)?;
    match frame.scope.ask(Question::Rows(sql))? {
        Some(Answer::Rows(rows)) => table(&rows).map_err(raise),
        _ => Ok(Value::from(())),
    }
}

/// `{% call statement('name', fetch_result=true) %}`, whose rows `load_result` gives.
#[derive(Debug)]
pub struct Statement(pub Frame);

impl Object for Statement {
    fn call(self: &Arc<Self>, state: &mut State<'_, '_>, arguments: &[Value]) -> Outcome {
        let (name, _, named): (Option<String>, Option<Value>, Kwargs) = from_args(arguments)?;
        let name = name.or(named.get("name")?).unwrap_or_default();
        let sql = named.get::<Value>("caller")?.call(state, &[])?;
        let table = run_query(&self.0, &[sql])?;
        if !table.is_none() {
            let result = context! { data => table.get_attr("rows")?, table, response => "SELECT" };
            self.0.scope.results.lock().insert(name, result);
        }
        Ok(Value::from(""))
    }
}

pub fn load_result(frame: &Frame, arguments: &[Value]) -> Outcome {
    Ok(frame.scope.results.lock().get(from_args::<(&str,)>(arguments)?.0).cloned().into())
}

pub fn columns_in_relation(frame: &Frame, arguments: &[Value]) -> Outcome {
    let (relation, named): (Option<Value>, Kwargs) = from_args(arguments)?;
    let relation = relation.or(named.get("relation")?).unwrap_or_default();
    let dialect = frame.scope.jinja.sql.dialect;
    relation.downcast_object_ref::<Handle>().inspect(|handle| frame.scope.reads(handle));
    let Some(Answer::Columns(columns)) = frame.scope.ask(Question::Columns(format!("select * from {relation}")))?
    else {
        return Ok(Value::from(Vec::<Value>::new()));
    };
    let column = |(name, data_type): (String, String)| {
        let name = if dialect == Dialect::Snowflake { name.to_uppercase() } else { name };
        Value::from_object(Column { name, data_type, dialect })
    };
    Ok(columns.into_iter().map(column).collect())
}

/// `adapter.get_relation(database, schema, identifier)` finds the project's own tables.
pub fn get_relation(frame: &Frame, arguments: &[Value]) -> Outcome {
    let (_, schema, identifier, named): (Option<Value>, Option<String>, Option<String>, Kwargs) = from_args(arguments)?;
    let schema = schema.or(named.get("schema")?).unwrap_or_default();
    let identifier = identifier.or(named.get("identifier")?).unwrap_or_default();
    let jinja = &frame.scope.jinja;
    let is_it = |handle: &&Handle| same_name(&handle.identifier, &identifier) && same_name(&handle.schema, &schema);
    match jinja.sources.values().chain(jinja.refs.values()).find(is_it) {
        Some(handle) => load_relation(frame, &[Value::from_object(handle.clone())]),
        None => Ok(Value::from(())),
    }
}

/// The relation, or none if it is a snapshot that has no table yet. A model is never stored, so `this` in one is none.
pub fn load_relation(frame: &Frame, arguments: &[Value]) -> Outcome {
    let (relation,): (Value,) = from_args(arguments)?;
    let Some(handle) = relation.downcast_object_ref::<Handle>() else { return Ok(Value::from(())) };
    frame.scope.reads(handle);
    let exists = matches!(frame.scope.ask(Question::Exists(handle.key()))?, Some(Answer::Exists(true)));
    Ok(if exists { relation.clone() } else { Value::from(()) })
}

#[derive(Debug)]
pub struct Column {
    name: String,
    data_type: String,
    dialect: Dialect,
}

impl Object for Column {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        Some(Value::from(match key.as_str()? {
            "name" | "column" => self.name.clone(),
            "quoted" => self.dialect.quote(&self.name),
            "data_type" => self.data_type.clone(),
            "dtype" => self.data_type.split('(').next()?.to_owned(),
            _ => return None,
        }))
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, _: &[Value]) -> Outcome {
        let kinds: &[&str] = match method {
            "is_string" => &["text", "varchar", "string"],
            "is_integer" => &["int", "bigint", "smallint", "tinyint"],
            "is_float" => &["float", "double", "real"],
            "is_numeric" => &["decimal", "num"],
            "is_number" => &["int", "bigint", "smallint", "tinyint", "float", "double", "real", "decimal", "num"],
            "string_size" => return Ok(Value::from(256)),
            _ => return Err(ErrorKind::UnknownMethod.into()),
        };
        Ok(kinds.iter().any(|kind| self.data_type.to_lowercase().starts_with(kind)).into())
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// One of agate's sequences, whose items also have names, with more attributes if it is a table or a column.
#[derive(Debug)]
struct Sequence {
    items: Vec<Value>,
    names: Arc<[String]>,
    attributes: Value,
}

fn sequence(items: Vec<Value>, names: &Arc<[String]>, attributes: Value) -> Value {
    Value::from_object(Sequence { items, names: names.clone(), attributes })
}

impl Object for Sequence {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let by_name = || self.names.iter().position(|name| key.as_str().is_some_and(|key| same_name(name, key)));
        let attribute = || self.attributes.get_item(key).ok().filter(|found| !found.is_undefined());
        key.as_usize().or_else(by_name).and_then(|position| self.items.get(position).cloned()).or_else(attribute)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.items.len())
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, _: &[Value]) -> Outcome {
        let pairs = || self.names.iter().map(Value::from).zip(self.items.clone());
        match method {
            "values" => Ok(Value::from(self.items.clone())),
            "keys" => Ok(self.names.iter().collect()),
            "items" => Ok(pairs().map(|(name, item)| Value::from(vec![name, item])).collect()),
            "dict" => Ok(Value::from_pairs(pairs())),
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}

/// Whether a value is a query's result or a part of one, which a copy as a list would rob of its names.
pub fn is_result(value: &Value) -> bool {
    value.downcast_object_ref::<Sequence>().is_some()
}

fn table(batch: &RecordBatch) -> Result<Value> {
    let names: Arc<[String]> = batch.schema().fields().iter().map(|field| field.name().clone()).collect();
    let cells =
        |array: &Arc<dyn Array>| (0..array.len()).map(|row| cell(&array.slice(row, 1))).collect::<Result<Vec<_>>>();
    let columns = batch.columns().iter().map(cells).collect::<Result<Vec<_>>>()?;
    let row = |row: usize| sequence(columns.iter().map(|column| column[row].clone()).collect(), &names, context! {});
    let rows: Vec<_> = (0..batch.num_rows()).map(row).collect();
    let unnamed = Arc::default();
    let column = |(cells, name): (&Vec<Value>, &String)| sequence(cells.clone(), &unnamed, context! { name });
    let attributes = context! {
        columns => sequence(columns.iter().zip(names.iter()).map(column).collect(), &names, context! {}),
        column_names => Value::from_iter(names.iter()),
        rows => rows.clone(),
    };
    Ok(sequence(rows, &unnamed, attributes))
}

fn cell(array: &Arc<dyn Array>) -> Result<Value> {
    let as_type = |to: &DataType| arrow::compute::cast(array, to).map_err(Error::from);
    Ok(match array.data_type() {
        _ if array.logical_null_count() == 1 => Value::from(()),
        DataType::Boolean => Value::from(array.as_boolean().value(0)),
        DataType::Date32 => Moment::date(as_type(&DataType::Int64)?.as_primitive::<Int64Type>().value(0)),
        DataType::Timestamp(_, zone) => {
            Moment::time(as_type(&DataType::Int64)?.as_primitive::<Int64Type>().value(0), zone.is_some())
        }
        found if found.is_floating() => {
            Value::from(as_type(&DataType::Float64)?.as_primitive::<Float64Type>().value(0))
        }
        found => {
            let text = array_value_to_string(array, 0)?;
            // Jinja has no decimals, so one that a float would print otherwise stays text.
            let float = text.parse::<f64>().ok().filter(|float| format!("{float:?}") == text).map(Value::from);
            let number = text.parse::<i128>().ok().map(Value::from).or(float).filter(|_| found.is_numeric());
            number.unwrap_or_else(|| Value::from(text))
        }
    })
}
