//! Arrow IPC, as a file (Feather) or as a stream.

use std::io::Read;
use std::sync::Arc;

use arrow::buffer::Buffer;
use arrow::ipc::reader::{FileDecoder, read_footer_length};
use arrow::ipc::{Block, Message, convert, root_as_footer, root_as_message};

use super::input::Input;
use super::{cut_off, damaged};
use crate::extract::part::Part;
use crate::extract::read_context::ReadContext;
use crate::model::Result;
use crate::storage::Object;

/// More than zstd or LZ4 can achieve.
const MAX_COMPRESSION: i64 = 40_000;
const END_OF_STREAM: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

pub fn read(input: &Input, context: &ReadContext) -> Result<Vec<Part>> {
    let origin = context.origin(input.name);
    let failed = |error| damaged(input.name, &error);
    if input.start().starts_with(b"ARROW1") {
        return read_file(input.name, input.seekable()?, context);
    }
    if !input.start().starts_with(&END_OF_STREAM[..4]) {
        return Err(cut_off(input.name, "it does not start as Arrow does"));
    }
    let mut stream = input.stream()?;
    let wrong = || cut_off(input.name, "its messages are not those of an Arrow stream");
    let (block, bytes) = next_message(input.name, &mut stream)?.ok_or_else(wrong)?;
    let first = message_of(&bytes, &block).ok_or_else(wrong)?;
    let schema = Arc::new(convert::fb_to_schema(first.header_as_schema().ok_or_else(wrong)?));
    let mut decoder = FileDecoder::new(schema.clone(), first.version());
    let mut next_batch = || {
        while let Some((block, bytes)) = next_message(input.name, &mut stream)? {
            check_lengths(&bytes, &block).ok_or_else(wrong)?;
            if message_of(&bytes, &block).is_some_and(|message| message.header_as_record_batch().is_some()) {
                return decoder.read_record_batch(&block, &bytes).map_err(failed);
            }
            decoder.read_dictionary(&block, &bytes).map_err(failed)?;
        }
        Ok(None)
    };
    context.batches(&origin, schema, std::iter::from_fn(|| next_batch().transpose()))
}

/// A stream's next message, or `None` at its end marker. Unlike Arrow's own reader, this allocates only what is there.
fn next_message(name: &str, stream: &mut impl Read) -> Result<Option<(Block, Buffer)>> {
    let mut bytes = Vec::new();
    let mut read = |bytes: &mut Vec<u8>, length: u64| match stream
        .by_ref()
        .take(length)
        .read_to_end(bytes)
        .map_err(|error| damaged(name, &error))? as u64
    {
        read if read == length => Ok(()),
        _ => Err(cut_off(name, "its stream has no end marker")),
    };
    read(&mut bytes, END_OF_STREAM.len() as u64)?;
    if bytes == END_OF_STREAM {
        return Ok(None);
    }
    let header_length = u32::from_le_bytes(bytes.as_chunks().0[1]);
    read(&mut bytes, header_length.into())?;
    let mut block = Block::new(0, bytes.len() as i32, 0);
    let message = message_of(&bytes, &block).ok_or_else(|| cut_off(name, "a message's header does not decode"))?;
    block.set_bodyLength(message.bodyLength());
    read(&mut bytes, block.bodyLength() as u64)?;
    Ok(Some((block, Buffer::from_vec(bytes))))
}

fn message_of<'a>(bytes: &'a [u8], block: &Block) -> Option<Message<'a>> {
    let header = bytes.get(..block.metaDataLength().try_into().ok()?)?;
    root_as_message(header.strip_prefix(&END_OF_STREAM[..4]).unwrap_or(header).get(4..)?).ok()
}

/// Arrow's own file reader allocates whatever length a file states, and a damaged one would end the process.
fn read_file(name: &str, object: &Object, context: &ReadContext) -> Result<Vec<Part>> {
    let size = object.size();
    let failed = |error| damaged(name, &error);
    let wrong = || cut_off(name, "its footer and its contents disagree");
    let end = size.checked_sub(10).ok_or_else(wrong)?;
    let length = read_footer_length((*object.read(end..size)?).try_into().map_err(|_| wrong())?).map_err(failed)?;
    let footer = object.read(end.checked_sub(length as u64).ok_or_else(wrong)?..end)?;
    let footer = root_as_footer(&footer).map_err(|_| wrong())?;
    let schema = Arc::new(convert::fb_to_schema(footer.schema().ok_or_else(wrong)?));
    let fetch = |block: &Block| {
        let start = u64::try_from(block.offset()).ok();
        let end = start.and_then(|start| {
            start.checked_add_signed(block.bodyLength())?.checked_add_signed(block.metaDataLength().into())
        });
        let (start, end) = start.zip(end).filter(|(start, end)| start <= end && *end <= size).ok_or_else(wrong)?;
        let bytes = object.read(start..end)?;
        check_lengths(&bytes, block).map(|()| Buffer::from(bytes)).ok_or_else(wrong)
    };
    let mut decoder = FileDecoder::new(schema.clone(), footer.version());
    for block in footer.dictionaries().into_iter().flatten() {
        decoder.read_dictionary(block, &fetch(block)?).map_err(failed)?;
    }
    let decode = |block| decoder.read_record_batch(block, &fetch(block)?).map_err(failed)?.ok_or_else(wrong);
    context.batches(&context.origin(name), schema, footer.recordBatches().into_iter().flatten().map(decode))
}

/// Each compressed buffer starts with its uncompressed length.
fn check_lengths(bytes: &[u8], block: &Block) -> Option<()> {
    let body = bytes.get(block.metaDataLength().try_into().ok()?..)?;
    let message = message_of(bytes, block)?;
    let batch = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data())?;
    let compressed = batch.compression().and(batch.buffers()).into_iter().flatten();
    compressed.filter(|buffer| buffer.length() > 0).try_for_each(|buffer| {
        let stated = i64::from_le_bytes(*body.get(buffer.offset().try_into().ok()?..)?.first_chunk()?);
        (stated / MAX_COMPRESSION <= buffer.length().min(body.len() as i64)).then_some(())
    })
}
