//! Arrays kept in scratch space as their raw buffers, so that reading one back costs no decoding.

use arrow::array::{Array, ArrayData, ArrayRef, make_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::datatypes::DataType;
use bytes::Bytes;
use itertools::Itertools;

use crate::model::Result;
use crate::storage::{Kept, Scratch};

pub struct Staged {
    data_type: DataType,
    rows: usize,
    offset: usize,
    nulls: Option<Kept>,
    buffers: Vec<Kept>,
    children: Vec<Staged>,
}

struct Owner(Buffer);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Staged {
    /// The array's buffers are kept whole, so it should not be a slice of a larger one.
    pub fn new(array: &dyn Array, scratch: &Scratch) -> Result<Self> {
        Self::of(&array.to_data(), scratch)
    }

    fn of(data: &ArrayData, scratch: &Scratch) -> Result<Self> {
        let keep = |buffer: &Buffer| scratch.keep(Bytes::from_owner(Owner(buffer.clone())));
        Ok(Self {
            data_type: data.data_type().clone(),
            rows: data.len(),
            offset: data.offset(),
            nulls: data.nulls().map(|nulls| keep(&nulls.inner().sliced())).transpose()?,
            buffers: data.buffers().iter().map(keep).try_collect()?,
            children: data.child_data().iter().map(|child| Self::of(child, scratch)).try_collect()?,
        })
    }

    pub fn data_type(&self) -> &DataType {
        &self.data_type
    }

    pub fn load(&self) -> Result<ArrayRef> {
        self.data().map(make_array)
    }

    fn data(&self) -> Result<ArrayData> {
        let load = |kept: &Kept| kept.read(0..kept.size()).map(Buffer::from);
        let nulls = self.nulls.as_ref().map(load).transpose()?;
        let builder = ArrayData::builder(self.data_type.clone())
            .len(self.rows)
            .offset(self.offset)
            .nulls(nulls.map(|bits| NullBuffer::new(BooleanBuffer::new(bits, 0, self.rows))))
            .buffers(self.buffers.iter().map(load).try_collect()?)
            .child_data(self.children.iter().map(Self::data).try_collect()?)
            .align_buffers(true);
        // SAFETY: these are the unchanged pieces of a valid array, from memory or from an unnamed temporary file.
        Ok(unsafe { builder.build_unchecked() })
    }
}
