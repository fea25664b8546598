//! Making the two row groups that one span of an erased file becomes.

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, not, nullif};
use arrow::datatypes::FieldRef;
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::{Rewrite, offsets, only_ids};
use crate::columnar::{Chunk, Encoder, RowGroup, Span};
use crate::engine::write::Sink;
use crate::model::Result;
use crate::table::{DataFile, MovedSpan};
use crate::values::types;

impl Rewrite<'_> {
    /// The rows that stay in the table. A column is decoded only where its stored chunk cannot be copied or cut.
    pub(super) fn row_group_in_table(
        &self,
        file: &DataFile,
        span: &Span,
        moved: &MovedSpan,
        sink: &Sink,
    ) -> Result<RowGroup> {
        let change = self.redaction.change();
        let fields = self.after.layout.schema.fields();
        let dropped = offsets(&moved.dropped);
        let is_kept = not(&flags(&moved.dropped, span))?;
        let is_erased = flags(&moved.erased, span);
        let mut columns: Vec<_> =
            self.reused_chunks(file, span, &dropped)?.into_iter().map(|chunk| chunk.map(|chunk| vec![chunk])).collect();
        let encoder = |column: usize| match self.after.is_key(fields[column].name()) {
            true => (column, sink.encoder(column)),
            false => (column, sink.encoder(column).without_text_bounds()),
        };
        let mut encoders = columns.iter().positions(Option::is_none).map(encoder).collect_vec();

        let definition = self.before.fingerprint_definition(Some(file));
        let stored = file.checksums.as_ref().filter(|_| sink.has_fingerprints() && change.is_none());
        let stored = stored
            .map(|checksums| checksums.fingerprints(&file.parquet, span.row_group, definition))
            .transpose()?
            .flatten();
        let needs_all = change.is_some() || sink.has_fingerprints() && stored.is_none();
        let kept = stored.into_iter().flatten().zip(is_kept.values()).filter(|(_, is_kept)| *is_kept);
        let mut fingerprints = kept.map(|(fingerprint, _)| fingerprint).collect_vec();

        let read = if needs_all {
            self.before.layout.all_columns()
        } else {
            encoders.iter().map(|(column, _)| *column).collect()
        };
        let mut first = 0;
        for batch in (!read.is_empty()).then(|| file.read(span, &read, None)).transpose()?.into_iter().flatten() {
            let mut batch = batch?;
            let [is_kept, is_erased] = [&is_kept, &is_erased].map(|flags| flags.slice(first, batch.num_rows()));
            first += batch.num_rows();
            if let Some(change) = change {
                batch = change.apply(&batch, &is_erased)?;
            }
            let batch = filter_record_batch(&batch, &is_kept)?;
            if needs_all {
                sink.add_fingerprints(&batch, &mut fingerprints)?;
            }
            for (position, (column, encoder)) in encoders.iter_mut().enumerate() {
                encoder.push(batch.column(if needs_all { *column } else { position }))?;
            }
        }
        for (column, encoder) in encoders {
            columns[column] = Some(encoder.finish()?);
        }
        let chunks = columns.into_iter().flatten().flatten().collect();
        Ok(RowGroup { rows: span.rows.len() - dropped.len(), chunks, fingerprints: sink.defined(fingerprints) })
    }

    /// For each of the table's columns afterwards, its stored chunk without the `dropped` rows, if that will do.
    fn reused_chunks(&self, file: &DataFile, span: &Span, dropped: &[u32]) -> Result<Vec<Option<Chunk>>> {
        let positions = types::positions(self.before.layout.schema.fields());
        let reuse = |field: &FieldRef| {
            let name = field.name();
            let is_changed = self.redaction.change().is_some_and(|change| change.changes(name));
            // A look-up by key goes by its bounds.
            let needs_text_bounds = self.after.is_key(name) && types::is_text(field.data_type()) && !dropped.is_empty();
            match positions.get(name.as_str()).filter(|_| !is_changed && !needs_text_bounds) {
                Some(column) if dropped.is_empty() => file.chunk(span, *column),
                Some(column) => file.chunk(span, *column)?.map_or(Ok(None), |chunk| chunk.without_rows(dropped)),
                None => Ok(None),
            }
        };
        self.after.layout.schema.fields().iter().map(reuse).collect()
    }

    /// The rows that only a stand-in needs. Those that are erased keep only their ids.
    pub(super) fn row_group_aside(
        &self,
        file: &DataFile,
        span: &Span,
        moved: &MovedSpan,
        sink: &Sink,
    ) -> Result<RowGroup> {
        let layout = &self.before.layout;
        let rows = offsets(&(&moved.dropped | &moved.erased));
        let has_values = !moved.dropped.is_subset(&moved.erased);
        let read = if has_values { layout.all_columns() } else { vec![layout.scd_id] };
        let mut is_erased = rows.iter().map(|row| Some(moved.erased.contains(u64::from(*row))));
        let encoder = |column| sink.encoder(column).without_text_bounds();
        let mut encoders = layout.all_columns().into_iter().map(encoder).collect_vec();
        for batch in (!rows.is_empty()).then(|| file.read(span, &read, Some(&rows))).transpose()?.into_iter().flatten()
        {
            let batch: RecordBatch = if has_values { batch? } else { only_ids(&batch?, layout)? };
            let is_erased: BooleanArray = is_erased.by_ref().take(batch.num_rows()).collect();
            for (column, (encoder, values)) in encoders.iter_mut().zip(batch.columns()).enumerate() {
                encoder.push(&if column == layout.scd_id { values.clone() } else { nullif(values, &is_erased)? })?;
            }
        }
        let chunks = encoders.into_iter().map(Encoder::finish).flatten_ok().collect::<Result<_>>()?;
        Ok(RowGroup { rows: rows.len(), chunks, fingerprints: None })
    }
}

/// Whether each of the span's rows is one of these.
fn flags(rows: &RoaringTreemap, span: &Span) -> BooleanArray {
    let mut flags = vec![false; span.rows.len()];
    rows.iter().for_each(|row| flags[row as usize] = true);
    flags.into()
}
