//! Reaching the plain values inside lists, structs and maps.

use arrow::array::{Array, ArrayRef, make_array};
use arrow::datatypes::DataType;
use itertools::Itertools;

/// Whether the type, or one inside it, passes the `test`.
pub fn any_leaf(data_type: &DataType, test: fn(&DataType) -> bool) -> bool {
    match data_type {
        DataType::Struct(fields) => fields.iter().any(|field| any_leaf(field.data_type(), test)),
        DataType::List(inner)
        | DataType::LargeList(inner)
        | DataType::FixedSizeList(inner, _)
        | DataType::Map(inner, _) => any_leaf(inner.data_type(), test),
        leaf => test(leaf),
    }
}

/// Replaces each array of plain values by what `change` makes of it, which must have its type and length.
pub fn map_leaves<E>(array: &ArrayRef, change: &impl Fn(&ArrayRef) -> Result<ArrayRef, E>) -> Result<ArrayRef, E> {
    if !array.data_type().is_nested() {
        return change(array);
    }
    let data = array.to_data();
    let children = data.child_data().iter().map(|child| Ok(map_leaves(&make_array(child.clone()), change)?.to_data()));
    let children = children.try_collect()?;
    Ok(make_array(data.into_builder().child_data(children).build().expect("the children keep their types and lengths")))
}
