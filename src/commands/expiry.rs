//! `keep_history`: removing the versions that ended longer ago, as an erasure.

use super::erase::{Eraser, commit_and_purge};
use crate::context::Context;
use crate::engine::CompiledRules;
use crate::engine::erasure::Expiry;
use crate::model::time::SECOND;
use crate::model::{Micros, Result};
use crate::storage::StorePath;
use crate::table::{Erasure, ErasureKind, Transaction};

/// The time up to which ended versions go. It is a whole second, so that it can be typed as it is printed.
pub fn horizon(keep: Micros, ctx: &Context) -> Micros {
    ctx.now.saturating_sub(keep).div_euclid(SECOND).saturating_mul(SECOND)
}

/// Gives the number of versions that went, or in a dry run would go.
pub fn run(place: &StorePath, horizon: Micros, dry_run: bool, ctx: &Context) -> Result<u64> {
    let mut total = 0;
    loop {
        let ((versions, is_complete), _) = commit_and_purge(place, dry_run, ctx, |table, erasure| {
            let compiled = CompiledRules::for_table(&table.contents)?;
            let expiry = Expiry::find(&compiled, &table.contents.files, horizon, dry_run, &ctx.scratch())?;
            if expiry.versions == 0 || dry_run {
                return Ok(((expiry.versions, true), None));
            }
            let mut transaction = Transaction::update(table.clone(), ctx.now)?;
            let eraser = Eraser::of_table(table, &compiled, &expiry, true, ctx)?;
            let erasure = Erasure { kind: ErasureKind::Expiry, until: horizon, ..erasure };
            eraser.replace_files(&mut transaction, &compiled, &erasure)?;
            let state = &mut transaction.contents.state;
            state.horizon = state.horizon.max(Some(horizon));
            state.expired_to = state.expired_to.max(expiry.latest_end);
            let versions = eraser.versions();
            eraser.conclude(&mut transaction, erasure, Vec::new())?;
            Ok(((versions, expiry.is_complete), Some(transaction)))
        })?;
        total += versions;
        if is_complete {
            return Ok(total);
        }
    }
}
