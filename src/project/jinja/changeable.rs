//! Lists and dicts that their methods change in place, as dbt's macros expect. minijinja's own are immutable.

use std::sync::Arc;

use indexmap::IndexMap;
use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};
use parking_lot::Mutex;

use super::bounds::bounded;
use super::introspection::is_result;
use super::values::Handle;

/// A copy of a list or a dict that can be changed, as can those within it. Any other value stays as it is.
pub fn wrap(value: Value) -> Result<Value, Error> {
    let is_changeable = value.downcast_object_ref::<List>().is_some() || value.downcast_object_ref::<Dict>().is_some();
    if is_changeable || value.downcast_object_ref::<Handle>().is_some() || is_result(&value) {
        return Ok(value);
    }
    Ok(match value.kind() {
        ValueKind::Seq => Value::from_object(List(Mutex::new(value.try_iter()?.map(wrap).collect::<Result<_, _>>()?))),
        ValueKind::Map if value.len().is_some() => Value::from_object(Dict(Mutex::new(pairs(&value)?))),
        _ => value,
    })
}

fn pairs(map: &Value) -> Result<IndexMap<Value, Value>, Error> {
    map.try_iter()?.map(|key| Ok((key.clone(), wrap(map.get_item(&key)?)?))).collect()
}

#[derive(Debug)]
struct List(Mutex<Vec<Value>>);

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.lock().get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.0.lock().len())
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, args: &[Value]) -> Result<Value, Error> {
        let length = self.0.lock().len();
        let from_start = |index: i64| usize::try_from(if index < 0 { index + length as i64 } else { index }).ok();
        let (position, added) = match method {
            "append" => (length, vec![from_args::<(Value,)>(args)?.0]),
            "extend" => (length, from_args::<(Value,)>(args)?.0.try_iter()?.collect()),
            "insert" => {
                let (index, item): (i64, Value) = from_args(args)?;
                (from_start(index).unwrap_or(0).min(length), vec![item])
            }
            "pop" => {
                let position = from_start(from_args::<(Option<i64>,)>(args)?.0.unwrap_or(-1));
                return Ok(self
                    .0
                    .lock()
                    .remove(position.filter(|position| *position < length).ok_or_else(no_such_item)?));
            }
            "remove" => {
                let (item,): (Value,) = from_args(args)?;
                let items = self.0.lock().clone();
                self.0.lock().remove(items.iter().position(|other| *other == item).ok_or_else(no_such_item)?);
                return Ok(Value::from(()));
            }
            _ => return Err(ErrorKind::UnknownMethod.into()),
        };
        let holder = Value::from_dyn_object(self.clone());
        let added = bounded(Value::from(added), Some(holder.clone()))?;
        let added: Vec<_> = added.try_iter()?.map(wrap).collect::<Result<_, _>>()?;
        self.0.lock().splice(position..position, added);
        // A list that is extended with itself doubles.
        if method == "extend" {
            bounded(holder, None)?;
        }
        Ok(Value::from(()))
    }
}

#[derive(Debug)]
struct Dict(Mutex<IndexMap<Value, Value>>);

impl Object for Dict {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.lock().get(key).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.lock().keys().cloned().collect())
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, args: &[Value]) -> Result<Value, Error> {
        let storable = |value: Value| bounded(value, Some(Value::from_dyn_object(self.clone())));
        match method {
            "update" => {
                for map in args {
                    for (key, value) in pairs(map)? {
                        let key = storable(key)?;
                        let value = storable(value)?;
                        self.0.lock().insert(key, value);
                    }
                }
                Ok(Value::from(()))
            }
            "setdefault" => {
                let (key, default): (Value, Option<Value>) = from_args(args)?;
                let key = storable(key)?;
                let default = wrap(storable(default.unwrap_or(Value::from(())))?)?;
                Ok(self.0.lock().entry(key).or_insert(default).clone())
            }
            "pop" => {
                let key = storable(args.first().cloned().ok_or_else(no_such_item)?)?;
                self.0.lock().shift_remove(&key).or(args.get(1).cloned()).ok_or_else(no_such_item)
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}

fn no_such_item() -> Error {
    Error::new(ErrorKind::InvalidOperation, "there is no such item")
}
