//! Carrying a job's messages within this process, so that tests and benchmarks can run a cluster's stages without one.

use parking_lot::Mutex;

use super::{Dispatch, Inbox, Message, Stage, work};
use crate::model::Result;
use crate::storage::{Scratch, Stores};

/// A [`super::Transport`].
pub fn transport_in_process(dispatch: &Dispatch, stores: &Stores, scratch: &Scratch) -> Result<Vec<Message>> {
    let start = |task: usize| Message { stage: Stage::Scan, task: task as u32, body: Default::default() };
    let under_way = Mutex::new((0..dispatch.tasks[Stage::Scan as usize]).map(start).collect::<Vec<_>>());
    for stage in Stage::WORKING {
        let mut inbox = Inbox::new(scratch);
        under_way
            .lock()
            .extract_if(.., |message| message.stage == stage)
            .try_for_each(|message| inbox.put(&message))?;
        work(&dispatch.spec, stage, inbox, stores, &|message| {
            under_way.lock().push(message);
            Ok(())
        })?;
    }
    Ok(under_way.into_inner())
}
