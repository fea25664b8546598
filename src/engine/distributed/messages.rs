//! What tasks send each other: keys, change tokens and positions, and of a row's other values only those of `deduplicate_by`.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut, Bytes};
use deltalake::kernel::Add;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::engine::match_result::MatchResult;
use crate::engine::scan::ExtractScanStats;
use crate::engine::shuffle::{Buckets, ShuffleBlock};
use crate::model::{Error, Result};
use crate::storage::Scratch;

/// A mailbox moves what it has received to scratch space this much at a time.
const LOOSE_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Scan,
    Match,
    Write,
    Driver,
}

impl Stage {
    pub const WORKING: [Self; 3] = [Self::Scan, Self::Match, Self::Write];

    pub fn next(self) -> Self {
        Self::numbered(self as u8 + 1)
    }

    pub fn numbered(number: u8) -> Self {
        Self::WORKING.get(usize::from(number)).copied().unwrap_or(Self::Driver)
    }
}

/// Bytes for one task. The stages before that task's pass them on.
pub struct Message {
    pub stage: Stage,
    pub task: u32,
    pub body: Bytes,
}

/// What a message holds. It starts with this and the number of the part that it is about.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Topic {
    /// Records for the match, or changes for the write.
    Rows,
    /// As JSON: the scopes of an extract's part, the notes of a stored one, or a report.
    Notes,
    /// The job will be refused or run again, so there is no point in going on.
    Halt,
    /// Makes sure that the task runs.
    Wake,
}

const HEADER_BYTES: usize = 5;

impl Message {
    pub(super) fn new(stage: Stage, task: usize, topic: Topic, part: usize, content: &[u8]) -> Self {
        let mut body = Vec::with_capacity(HEADER_BYTES + content.len());
        body.put_u8(topic as u8);
        body.put_u32_le(part as u32);
        body.put_slice(content);
        Self { stage, task: task as u32, body: body.into() }
    }

    pub(super) fn notes(stage: Stage, task: usize, part: usize, notes: &impl Serialize) -> Result<Self> {
        Ok(Self::new(stage, task, Topic::Notes, part, &serde_json::to_vec(notes).map_err(Error::internal)?))
    }

    pub(super) fn report(&self) -> Result<TaskReport> {
        parse(self.body.get(HEADER_BYTES..).unwrap_or_default())
    }
}

pub(super) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(Error::internal)
}

/// What each task tells the driver.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct TaskReport {
    pub stage: Stage,
    pub task: u32,
    pub failure: Option<Error>,
    /// A write task did nothing, because the job will be refused or run again.
    pub was_halted: bool,
    /// Of records and changes. The driver checks that what was sent has arrived, once.
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// One for each part of the extracts that it scanned.
    pub notes: Vec<ExtractScanStats>,
    pub match_result: MatchResult,
    /// What its share of the table's files has become.
    pub files: Vec<Add>,
}

/// The messages for some tasks of one stage, in scratch space.
pub struct Inbox {
    scratch: Scratch,
    tasks: BTreeSet<u32>,
    /// One bucket for each task, in which each message follows its length.
    loose: Buckets,
    loose_bytes: usize,
    block: Vec<ShuffleBlock>,
}

/// One task's notes, each with the number of its part and in that order, and whether it should work at all.
#[derive(Default)]
pub(super) struct TaskInput {
    pub notes: Vec<(u32, Bytes)>,
    pub is_halted: bool,
}

impl Inbox {
    pub fn new(scratch: &Scratch) -> Self {
        let scratch = scratch.clone();
        let loose = Buckets(Vec::new());
        Self { scratch, tasks: BTreeSet::new(), loose, loose_bytes: 0, block: Vec::new() }
    }

    pub fn put(&mut self, Message { task, body, .. }: &Message) -> Result<()> {
        self.tasks.insert(*task);
        self.loose.0.resize(self.loose.0.len().max(*task as usize + 1), Vec::new());
        let bucket = &mut self.loose.0[*task as usize];
        bucket.put_u32_le(body.len() as u32);
        bucket.put_slice(body);
        self.loose_bytes += body.len();
        if self.loose_bytes >= LOOSE_BYTES { self.finish() } else { Ok(()) }
    }

    pub(super) fn finish(&mut self) -> Result<()> {
        self.loose_bytes = 0;
        self.block.push(Buckets(std::mem::take(&mut self.loose.0)).finish(&self.scratch)?);
        Ok(())
    }

    pub(super) fn scratch(&self) -> &Scratch {
        &self.scratch
    }

    pub(super) fn tasks(&self) -> &BTreeSet<u32> {
        &self.tasks
    }

    /// Hands over a task's messages of rows one by one, unsorted, and gives the rest.
    pub(super) fn open(&self, task: u32, mut on_rows: impl FnMut(u32, Bytes) -> Result<()>) -> Result<TaskInput> {
        let mut input = TaskInput::default();
        for block in self.block.iter().filter(|block| (task as usize) < block.buckets()) {
            let mut bytes = block.read(task as usize)?;
            while let Ok(length) = bytes.try_get_u32_le() {
                let mut body = bytes.split_to(length as usize);
                match body.try_get_u8().ok().zip(body.try_get_u32_le().ok()) {
                    Some((topic, part)) if topic == Topic::Rows as u8 => on_rows(part, body)?,
                    Some((topic, part)) if topic == Topic::Notes as u8 => input.notes.push((part, body)),
                    header => input.is_halted |= header.is_some_and(|(topic, _)| topic == Topic::Halt as u8),
                }
            }
        }
        input.notes.sort_by_key(|(part, _)| *part);
        Ok(input)
    }
}
