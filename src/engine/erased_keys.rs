//! Recognising erased keys in extracts, by their salted hashes.
//!
//! A hash is 96 bits of a SHA-256, behind 32 bits of a quick hash that spares computing that for nearly all other keys.

use arrow::datatypes::{DataType, Decimal128Type, DecimalType};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::key_notes::KeyNote;
use super::{CompiledRules, key};
use crate::model::{Error, Mask, Micros, Result, normal_name, time};
use crate::sql::Expression;
use crate::storage::StorePath;
use crate::table::{Contents, Erasure, KeyHashes, State};
use crate::values::mask::without_trailing_zeros;
use crate::values::numbers::Number;
use crate::values::text_format::TextFormat;
use crate::values::times::{DateOrder, Moment};
use crate::values::types::{MAX_DIGITS, parse_type, type_name};

const TAG_SHIFT: u32 = 96;
const TEXT: &str = "string";
const HASHED: &str = "hmac";

/// What the erasures of one kind, of keys or of columns, mean for one job.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ErasedKeys {
    salt: Uuid,
    erasures: Vec<Scope>,
    /// Ascending, each with the number of its erasure.
    hashes: Vec<(u128, u32)>,
    text_format: TextFormat,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Scope {
    pub columns: Vec<String>,
    is_forever: bool,
    until: Micros,
    applied_at: Micros,
    /// For each part of the key that has become text since: whether it was an integer.
    respelt: Vec<Option<bool>>,
}

fn tag(salt: Uuid, digest: u128) -> u128 {
    u128::from(xxh3_64_with_seed(&digest.to_le_bytes(), salt.as_u64_pair().0) >> 32)
}

fn salted(salt: Uuid, digest: u128) -> u128 {
    let hash = Sha256::new().chain_update(salt).chain_update(digest.to_le_bytes()).finalize();
    tag(salt, digest) << TAG_SHIFT | u128::from_be_bytes(hash.as_chunks().0[0]) >> (128 - TAG_SHIFT)
}

fn in_hex(salt: Uuid, digests: impl Iterator<Item = u128>) -> String {
    digests.map(|digest| salted(salt, digest)).sorted().dedup().map(|hash| hex::encode(hash.to_be_bytes())).collect()
}

fn from_hex(hashes: &str) -> Result<Vec<u128>> {
    let bytes = hex::decode(hashes).map_err(Error::internal)?;
    Ok(bytes.as_chunks().0.iter().copied().map(u128::from_be_bytes).collect())
}

/// What decides how each part of the key is spelt.
fn key_types(compiled: &CompiledRules, state: &State) -> Vec<String> {
    let describe = |part: &Expression| {
        let mut inputs = part.inputs.fields().iter().map(|field| match state.masks.get(&normal_name(field.name())) {
            Some(stored) if stored.mask == Mask::Hmac => HASHED.to_owned(),
            _ => type_name(field.data_type()),
        });
        if part.is_column() { inputs.join("") } else { format!("expression of {}", inputs.join(", ")) }
    };
    compiled.key.iter().map(describe).collect()
}

/// The hashes by which an erasure remembers these keys. It gives the table a salt if it has none.
pub fn hash_keys<'a>(
    keys: impl Iterator<Item = &'a [u8]> + Clone,
    compiled: &CompiledRules,
    state: &mut State,
) -> KeyHashes {
    let salt = *state.erasure_salt.get_or_insert_with(Uuid::new_v4);
    let types = key_types(compiled, state);
    let text_format = TextFormat::in_zone(compiled.zone);
    let readings = keys.clone().flat_map(|key| other_digests(key, compiled, |part| types[part] == TEXT, &text_format));
    KeyHashes {
        key: compiled.key.iter().map(|part| part.name.clone()).collect(),
        exact: in_hex(salt, keys.map(|key| compiled.key_digest(key))),
        readings: in_hex(salt, readings),
        types,
    }
}

/// Salts the hashes that format 1 kept. The `stored` contents have the key's types.
pub fn upgrade_erased_keys(state: &mut State, stored: &Contents, table: &StorePath) -> Result<()> {
    if state.erased_keys.size() == 0 {
        return Ok(());
    }
    let bytes = std::mem::take(&mut state.erased_keys).read(table)?;
    let salt = *state.erasure_salt.get_or_insert_with(Uuid::new_v4);
    let compiled = CompiledRules::for_table(stored)?;
    let types = key_types(&compiled, state);
    for ((until, applied_at), notes) in &KeyNote::read_all(&bytes).chunk_by(|note| (note.time, note.shown)) {
        let digests = notes.map(|note| note.digest).collect_vec();
        let keys = digests.len() as u64;
        let exact = in_hex(salt, digests.into_iter());
        let key = compiled.key.iter().map(|part| part.name.clone()).collect();
        let hashes = KeyHashes { key, types: types.clone(), exact, readings: String::new() };
        let version = state.erased_in.unwrap_or_default();
        state.record_erasure(&Erasure { version, applied_at, keys, until, hashes, ..Erasure::default() })?;
    }
    Ok(())
}

impl ErasedKeys {
    /// Refuses a key whose hashes cannot be told from those that the `erasures` have.
    pub fn new<'a>(
        erasures: impl Iterator<Item = &'a Erasure>,
        compiled: &CompiledRules,
        state: &State,
        text_format: TextFormat,
    ) -> Result<Self> {
        let mut known = Self { salt: state.erasure_salt.unwrap_or_default(), text_format, ..Self::default() };
        let now = key_types(compiled, state);
        for erasure in erasures {
            let KeyHashes { key, types, exact, readings } = &erasure.hashes;
            let is_same_key = key.iter().map(|part| normal_name(part)).eq(compiled.key_names());
            if !is_same_key || !types.iter().zip(&now).all(|(then, now)| are_comparable(then, now)) {
                if erasure.depends_on_key() {
                    return Err(other_key(erasure, is_same_key));
                }
                continue;
            }
            let pairs = || types.iter().zip(&now);
            let number = known.erasures.len() as u32;
            let was_text = pairs().any(|(then, now)| then == TEXT && now != TEXT);
            let hashes = [from_hex(exact)?, from_hex(if was_text { readings } else { "" })?];
            known.hashes.extend(hashes.into_iter().flatten().map(|hash| (hash, number)));
            let is_integer = |name: &str| parse_type(name).is_ok_and(|data_type| data_type.is_integer());
            known.erasures.push(Scope {
                columns: erasure.columns.clone(),
                is_forever: erasure.is_forever,
                until: erasure.until,
                applied_at: erasure.applied_at,
                respelt: pairs().map(|(then, now)| (then != TEXT && now == TEXT).then(|| is_integer(then))).collect(),
            });
        }
        known.hashes.sort_unstable();
        Ok(known)
    }

    pub fn is_empty(&self) -> bool {
        self.hashes.is_empty()
    }

    /// The numbers of the erasures that have a key with this digest.
    fn with_digest(&self, digest: u128) -> impl Iterator<Item = usize> {
        let tag = tag(self.salt, digest);
        let from_tag = &self.hashes[self.hashes.partition_point(|(hash, _)| hash >> TAG_SHIFT < tag)..];
        let tagged = from_tag.iter().take_while(move |(hash, _)| hash >> TAG_SHIFT == tag);
        tagged.filter(move |(hash, _)| *hash == salted(self.salt, digest)).map(|(_, number)| *number as usize)
    }

    /// The erasures of a key, each with whether it holds for later extracts too.
    ///
    /// While a key was an integer, `007` could only mean 7. Since it became text, that may be another key.
    pub fn of(&self, compiled: &CompiledRules, key: &[u8]) -> Vec<(&Scope, bool)> {
        let exact = self.with_digest(compiled.key_digest(key));
        let mut found = exact.map(|number| (&self.erasures[number], true)).collect_vec();
        let changed =
            self.erasures.iter().map(|scope| &scope.respelt).filter(|parts| parts.iter().any(Option::is_some));
        for respelt in changed.dedup() {
            let digests = other_digests(key, compiled, |part| respelt[part].is_some(), &self.text_format);
            let scopes =
                digests.into_iter().flat_map(|digest| self.with_digest(digest)).map(|number| &self.erasures[number]);
            let scopes = scopes.filter(|scope| scope.respelt == *respelt);
            found.extend(scopes.map(|scope| (scope, !respelt.contains(&Some(true)))));
        }
        found
    }

    /// The time up to which a key's rows are void, in files that were `written` then. An erasure covers what describes an
    /// earlier moment, and whatever was written before it.
    #[inline]
    pub fn until(&self, compiled: &CompiledRules, key: &[u8], written: Micros) -> Option<Micros> {
        if self.is_empty() {
            return None;
        }
        let until = |(scope, is_lasting): (&Scope, bool)| match scope.is_forever && is_lasting {
            false if written > scope.applied_at => scope.until,
            _ => Micros::MAX,
        };
        self.of(compiled, key).into_iter().map(until).max()
    }
}

/// A digest survives another type for a plain column, but not for a value within an expression, and not a mask.
fn are_comparable(then: &str, now: &str) -> bool {
    then == now || parse_type(then).is_ok() && parse_type(now).is_ok()
}

fn other_key(erasure: &Erasure, has_same_names: bool) -> Error {
    let key = erasure.hashes.key.join(", ");
    let (change, kept) = match has_same_names {
        true => ("another type or a mask changes how `unique_key` spells them", " as it is"),
        false => ("another `unique_key` could bring them back", ""),
    };
    Error::refused(format!("keys have been erased from the table, and {change}")).hint(format_args!(
        "nothing was written; keep `{key}`{kept}, or start a new table under another `alias` and erase them there"
    ))
}

/// The digests that a key would have if some of its parts of text, among those that `may_differ`, had another type.
fn other_digests(
    key: &[u8],
    compiled: &CompiledRules,
    may_differ: impl Fn(usize) -> bool,
    text_format: &TextFormat,
) -> Vec<u128> {
    let spellings = key::parts(key).enumerate().map(|(number, part)| {
        let others = if may_differ(number) { readings(part, text_format) } else { Vec::new() };
        std::iter::once(part.to_vec()).chain(others).unique().collect_vec()
    });
    spellings.multi_cartesian_product().skip(1).map(|parts| compiled.key_digest(&key::joined(&parts))).collect()
}

/// How a digest spells the numbers, times and truth values that a text could be read as.
fn readings(text: &[u8], text_format: &TextFormat) -> Vec<Vec<u8>> {
    const SCALE: i8 = 18;
    let text = text.trim_ascii();
    let lenient = TextFormat { declared: true, ..text_format.clone() };
    let number = |decimal_separator, grouped| {
        Number::parse(text, &TextFormat { decimal_separator, grouped, ..lenient.clone() })?.decimal(MAX_DIGITS, SCALE)
    };
    let numbers =
        number(b'.', false).map_or_else(|| [number(b',', true), number(b'.', true)], |plain| [Some(plain), None]);
    let numbers = numbers.into_iter().flatten().map(|units| Decimal128Type::format_decimal(units, MAX_DIGITS, SCALE));
    let numbers = numbers.map(|digits| without_trailing_zeros(digits.as_bytes()).to_vec());

    let moments = [DateOrder::DayFirst, DateOrder::MonthFirst]
        .map(|order| Moment::parse(text, &TextFormat { date_order: Some(order), ..lenient.clone() }));
    let times = moments.into_iter().flatten().flat_map(|moment| {
        [moment.instant(lenient.zone), (!moment.has_time).then_some(moment.wall)].into_iter().flatten()
    });
    let times = times.map(|instant| {
        let mut spelt = Vec::new();
        time::write(&mut spelt, instant);
        key::in_digest(&spelt, &DataType::Date32).to_vec()
    });
    let is =
        |word: &&str| text.eq_ignore_ascii_case(word.as_bytes()) || text.eq_ignore_ascii_case(&word.as_bytes()[..1]);
    numbers.chain(times).chain(["true", "false"].into_iter().filter(is).map(Vec::from)).collect()
}
