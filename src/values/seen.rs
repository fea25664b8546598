//! Which parts of a column have held a value. A part that has not has no type of its own yet.

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use super::types::{find_field, is_text, list_of, struct_of};
use crate::model::normal_name;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Seen {
    /// Only NULLs and blanks.
    #[default]
    Nothing,
    Values,
    Items(Box<Seen>),
    /// By normal name. With none, only `{}`, which is stored as text.
    Fields(BTreeMap<String, Seen>),
}

impl Seen {
    /// `has_values` is asked about each of the type's Parquet columns in turn.
    pub fn of_leaves(data_type: &DataType, has_values: &mut impl FnMut() -> bool) -> Self {
        match data_type {
            DataType::Struct(fields) => {
                let each = fields.iter().map(|f| (normal_name(f.name()), Self::of_leaves(f.data_type(), has_values)));
                Self::Fields(each.collect())
            }
            DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
                Self::Items(Self::of_leaves(item.data_type(), has_values).into())
            }
            DataType::Map(entries, _) => {
                Self::of_leaves(entries.data_type(), has_values);
                Self::Values
            }
            _ if has_values() && !data_type.is_null() => Self::Values,
            _ => Self::Nothing,
        }
    }

    pub fn all_of(data_type: &DataType) -> Self {
        Self::of_leaves(data_type, &mut || true)
    }

    pub fn of_array(array: &dyn Array) -> Self {
        match array.data_type() {
            _ if array.logical_null_count() == array.len() => Self::Nothing,
            DataType::Struct(fields) => {
                let each = fields.iter().zip(array.as_struct().columns());
                Self::Fields(each.map(|(field, values)| (normal_name(field.name()), Self::of_array(values))).collect())
            }
            DataType::List(_) => Self::Items(Self::of_array(array.as_list::<i32>().values()).into()),
            DataType::LargeList(_) => Self::Items(Self::of_array(array.as_list::<i64>().values()).into()),
            DataType::Utf8 if array.as_string::<i32>().iter().flatten().all(|text| text == "{}") => {
                Self::Fields(BTreeMap::new())
            }
            _ => Self::Values,
        }
    }

    /// What either has seen.
    pub fn or(self, other: &Self) -> Self {
        match (self, other) {
            (this, Self::Nothing) => this,
            (Self::Nothing, other) => other.clone(),
            (Self::Items(item), Self::Items(other)) => Self::Items(item.or(other).into()),
            (Self::Fields(mut fields), Self::Fields(others)) => {
                for (name, other) in others {
                    let seen = fields.entry(name.clone()).or_default();
                    *seen = std::mem::take(seen).or(other);
                }
                Self::Fields(fields)
            }
            _ => Self::Values,
        }
    }

    /// The same, in the shape of the type that the values are stored in.
    pub fn within(&self, data_type: &DataType) -> Self {
        match (self, data_type) {
            (Self::Nothing, _) => Self::Nothing,
            (Self::Items(item), DataType::List(field)) => Self::Items(item.within(field.data_type()).into()),
            (Self::Fields(_), DataType::Struct(fields)) => {
                let each = fields.iter().map(|f| (normal_name(f.name()), self.field(f.name()).within(f.data_type())));
                Self::Fields(each.collect())
            }
            (Self::Fields(fields), text) if fields.is_empty() && is_text(text) => self.clone(),
            _ => Self::all_of(data_type),
        }
    }

    fn field(&self, name: &str) -> &Self {
        match self {
            Self::Fields(fields) => fields.get(&normal_name(name)).unwrap_or(&Self::Nothing),
            other => other,
        }
    }

    pub fn is_whole(&self) -> bool {
        match self {
            Self::Nothing => false,
            Self::Values => true,
            Self::Items(item) => item.is_whole(),
            Self::Fields(fields) => !fields.is_empty() && fields.values().all(Self::is_whole),
        }
    }

    /// The `stored` type, in which each part that has held no value takes the type of the values that are `found` for it.
    pub fn adopt(&self, stored: &DataType, found: &DataType, found_seen: &Self) -> DataType {
        match (self, stored, found, found_seen) {
            (.., Self::Nothing) => stored.clone(),
            (Self::Nothing, ..) => found.clone(),
            (Self::Fields(fields), _, DataType::Struct(_), _) if fields.is_empty() => found.clone(),
            (Self::Items(item), DataType::List(old), DataType::List(new), Self::Items(found_item)) => {
                list_of(item.adopt(old.data_type(), new.data_type(), found_item))
            }
            (Self::Fields(_), DataType::Struct(old), DataType::Struct(new), _) => struct_of(old.iter().map(|field| {
                let name = field.name();
                let adopt =
                    |at: usize| self.field(name).adopt(field.data_type(), new[at].data_type(), found_seen.field(name));
                (name.as_str(), find_field(new, name).map_or_else(|| field.data_type().clone(), adopt))
            })),
            _ => stored.clone(),
        }
    }
}
