//! Telling keys that were deleted from keys that an extract only spells in another way.

use super::compiled_rules::{CompiledRules, inputs};
use super::key::EncodedKeys;
use crate::extract::Extract;
use crate::model::Result;

/// One of the `lost` keys that the extract has in another letter case or with other spaces around it, in both spellings.
pub fn find_respelt(lost: &[String], compiled: &CompiledRules, extract: &Extract) -> Result<Option<(String, String)>> {
    let plain = |key: &str| key.to_lowercase().replace(char::is_whitespace, "");
    let plain_lost: Vec<_> = lost.iter().map(|key| plain(key)).collect();
    let columns = inputs(&compiled.key, extract.schema());
    let mut keys = EncodedKeys::default();
    for part in 0..extract.parts().len() {
        for batch in extract.read(part, &columns, None)? {
            let batch = batch?;
            compiled.keys(&batch, &mut keys)?;
            for key in (0..batch.num_rows()).map(|row| compiled.describe_key(keys.get(row))) {
                let plain_key = plain(&key);
                if let Some(at) =
                    plain_lost.iter().zip(lost).position(|(plain, lost)| *plain == plain_key && *lost != key)
                {
                    return Ok(Some((lost[at].clone(), key)));
                }
            }
        }
    }
    Ok(None)
}
