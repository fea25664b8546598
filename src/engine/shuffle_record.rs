//! The small records that pass between stages. A row's values never do.

use super::key;
use crate::model::Micros;
use crate::scd::Observation;

/// A row of an extract or of the table, as the match sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Record<'a> {
    pub key: &'a [u8],
    /// The row's offset in its part.
    pub row: u32,
    /// A delete in an extract, or a tombstone in the table.
    pub is_deleted: bool,
    pub updated_at: Option<Micros>,
    /// For an extract's row, its `first_valid_from`.
    pub start: Option<Micros>,
    pub end: Option<Micros>,
    pub fingerprint: Option<u64>,
    /// Only an extract's rows have one, and they have no end.
    pub rounded_fingerprint: Option<u64>,
    pub scope: Option<u64>,
    /// Sorts as `deduplicate_by` does. In a change log, it is the row's [sequence](super::sequence).
    pub order: &'a [u8],
}

/// What the match asks the write to do with a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// The stored version ends.
    Close { end: Micros },
    /// The row becomes a version.
    Version { updated_at: Micros, start: Micros, end: Option<Micros> },
    /// The row's values become the tombstone of its version that started at `follows`.
    Tombstone { follows: Micros, start: Micros, end: Option<Micros> },
}

const DELETED: u8 = 1;
const UPDATED_AT: u8 = 2;
const START: u8 = 4;
const END: u8 = 8;
const FINGERPRINT: u8 = 16;
const SCOPE: u8 = 32;
const ORDER: u8 = 64;
const ROUNDED_FINGERPRINT: u8 = 128;
/// Takes the place of a length that does not fit one byte.
const LONG: u8 = u8::MAX;

#[inline(always)]
fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(bytes.len().min(LONG.into()) as u8);
    if bytes.len() >= LONG.into() {
        out.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
    }
    key::append(out, bytes);
}

#[inline(always)]
fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    let (bytes, rest) = input.split_first_chunk()?;
    *input = rest;
    Some(*bytes)
}

#[inline(always)]
fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = match take(input)? {
        [LONG] => u32::from_le_bytes(take(input)?) as usize,
        [length] => length.into(),
    };
    input.split_off(..length)
}

impl<'a> Record<'a> {
    /// What an extract's row says about its key.
    #[inline(always)]
    pub fn observation(&self) -> Observation {
        match self.is_deleted {
            true => Observation::Delete { updated_at: self.updated_at },
            false => Observation::Row {
                updated_at: self.updated_at,
                fingerprint: self.fingerprint.unwrap_or(0),
                rounded_fingerprint: self.rounded_fingerprint,
            },
        }
    }

    #[inline(always)]
    pub fn write(&self, out: &mut Vec<u8>) {
        // Room for every number is made at once, and what is not needed is given back.
        let start = out.len();
        let mut length = 5;
        out.extend_from_slice(&[0; 48]);
        let head = &mut out[start..start + 48];
        let mut flags = if self.is_deleted { DELETED } else { 0 } | if self.order.is_empty() { 0 } else { ORDER };
        let mut put = |flag: u8, value: Option<[u8; 8]>| {
            if let Some(bytes) = value {
                flags |= flag;
                head[length..length + 8].copy_from_slice(&bytes);
                length += 8;
            }
        };
        put(UPDATED_AT, self.updated_at.map(i64::to_le_bytes));
        put(START, self.start.map(i64::to_le_bytes));
        put(END, self.end.map(i64::to_le_bytes));
        put(FINGERPRINT, self.fingerprint.map(u64::to_le_bytes));
        put(ROUNDED_FINGERPRINT, self.rounded_fingerprint.map(u64::to_le_bytes));
        put(SCOPE, self.scope.map(u64::to_le_bytes));
        head[0] = flags;
        head[1..5].copy_from_slice(&self.row.to_le_bytes());
        out.truncate(start + length);
        put_bytes(out, self.key);
        if !self.order.is_empty() {
            put_bytes(out, self.order);
        }
    }

    #[inline(always)]
    fn read(input: &mut &'a [u8]) -> Option<Self> {
        let [flags, row @ ..] = take::<5>(input)?;
        let mut number = |flag: u8| if flags & flag == 0 { None } else { take::<8>(input) };
        Some(Self {
            row: u32::from_le_bytes(row),
            is_deleted: flags & DELETED != 0,
            updated_at: number(UPDATED_AT).map(i64::from_le_bytes),
            start: number(START).map(i64::from_le_bytes),
            end: number(END).map(i64::from_le_bytes),
            fingerprint: number(FINGERPRINT).map(u64::from_le_bytes),
            rounded_fingerprint: number(ROUNDED_FINGERPRINT).map(u64::from_le_bytes),
            scope: number(SCOPE).map(u64::from_le_bytes),
            key: take_bytes(input)?,
            order: if flags & ORDER == 0 { &[] } else { take_bytes(input)? },
        })
    }

    #[inline(always)]
    pub fn read_all(mut input: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(
            #[inline(always)]
            move || Self::read(&mut input),
        )
    }
}

/// A change travels as a record with no key, in which the usual `updated_at`, the start, is left out.
impl Change {
    #[inline]
    pub fn write(self, row: u32, out: &mut Vec<u8>) {
        let (is_deleted, updated_at, start, end) = match self {
            Self::Close { end } => (false, None, None, Some(end)),
            Self::Version { updated_at, start, end } => {
                (false, Some(updated_at).filter(|u| *u != start), Some(start), end)
            }
            Self::Tombstone { follows, start, end } => (true, Some(follows), Some(start), end),
        };
        Record { row, is_deleted, updated_at, start, end, ..Record::default() }.write(out);
    }

    pub fn read_all(input: &[u8]) -> impl Iterator<Item = (u32, Self)> {
        Record::read_all(input).map(|Record { row, is_deleted, updated_at, start, end, .. }| {
            let change = match start {
                None => Self::Close { end: end.unwrap_or_default() },
                Some(start) if is_deleted => Self::Tombstone { follows: updated_at.unwrap_or(start), start, end },
                Some(start) => Self::Version { updated_at: updated_at.unwrap_or(start), start, end },
            };
            (row, change)
        })
    }
}
