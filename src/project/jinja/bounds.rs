//! Keeping Jinja values within bounds. Printing or dropping one that is cyclic or very deep would overflow the stack.
//!
//! A value can only grow step by step by being stored, so each `set`, `append` and macro call checks what it stores.

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

const MAX_DEPTH: usize = 64;
const MAX_BYTES: usize = 16 << 20;
/// What each item of a list or a map counts for.
const ITEM_BYTES: usize = 16;

/// Gives `value` back, provided that it can be stored in `holder`.
pub fn bounded(value: Value, holder: Option<Value>) -> Result<Value, Error> {
    let mut room = MAX_BYTES;
    measure(&value, holder.as_ref(), 0, &mut room)?;
    Ok(value)
}

fn measure(value: &Value, holder: Option<&Value>, depth: usize, room: &mut usize) -> Result<(), Error> {
    let refusal = |cause: String| Error::new(ErrorKind::InvalidOperation, cause);
    *room = room
        .checked_sub(ITEM_BYTES + value.as_str().map_or(0, str::len))
        .ok_or_else(|| refusal(format!("a value is larger than the limit of {} MiB", MAX_BYTES >> 20)))?;
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::Iterable) {
        return Ok(());
    }
    if depth == MAX_DEPTH {
        return Err(refusal(format!("a value is nested more than {MAX_DEPTH} deep")));
    }
    if holder.is_some_and(|holder| minijinja::tests::is_sameas(holder, value)) {
        return Err(refusal("a value would hold itself".to_owned()));
    }
    // Iterating may use up a value of unknown length.
    for item in value.len().and_then(|_| value.try_iter().ok()).into_iter().flatten() {
        measure(&item, holder, depth + 1, room)?;
        if value.kind() == ValueKind::Map {
            measure(&value.get_item(&item)?, holder, depth + 1, room)?;
        }
    }
    Ok(())
}
