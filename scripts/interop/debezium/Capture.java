// Runs Debezium's embedded engine, and writes each batch of events in four formats, as Kafka Connect's sinks would.
//
//     java -cp LIBRARIES Capture.java ENGINE.properties FOLDER FIRST_FILE_NUMBER

import io.apicurio.registry.utils.converter.avro.AvroData;
import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.RecordChangeEvent;
import io.debezium.engine.format.ChangeEventFormat;
import io.debezium.transforms.ExtractNewRecordState;
import org.apache.avro.file.DataFileWriter;
import org.apache.avro.generic.GenericDatumWriter;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.source.SourceRecord;

void main(String[] arguments) throws Exception {
    var properties = new Properties();
    try (var reader = Files.newBufferedReader(Path.of(arguments[0]))) {
        properties.load(reader);
    }
    var folder = Path.of(arguments[1]);
    var number = new AtomicInteger(Integer.parseInt(arguments[2]));
    var flatten = new ExtractNewRecordState<SourceRecord>();
    flatten.configure(Map.of(
            "add.fields", "op,source.ts_ms,source.lsn",
            "delete.tombstone.handling.mode", "rewrite-with-tombstone",
            "replace.null.with.default", "false"));

    DebeziumEngine.ChangeConsumer<RecordChangeEvent<SourceRecord>> consumer = (events, committer) -> {
        var records = events.stream().map(RecordChangeEvent::record).toList();
        var flat = records.stream().map(flatten::apply).filter(Objects::nonNull).toList();
        var name = "part_" + number.getAndIncrement();
        publish(folder.resolve("flattened", name + ".json"), json(flat, true));
        publish(folder.resolve("avro", name + ".avro"), avro(records));
        publish(folder.resolve("schemaless", name + ".json"), json(records, false));
        publish(folder.resolve("envelope", name + ".json"), json(records, true));
        for (var event : events) {
            committer.markProcessed(event);
        }
        committer.markBatchFinished();
    };
    DebeziumEngine.create(ChangeEventFormat.of(Connect.class)).using(properties).notifying(consumer).build().run();
}

byte[] json(List<SourceRecord> records, boolean withSchemas) {
    var lines = new ByteArrayOutputStream();
    try (var converter = new JsonConverter()) {
        converter.configure(Map.of("schemas.enable", withSchemas, "replace.null.with.default", false), false);
        for (var record : records) {
            var value = converter.fromConnectData(record.topic(), record.valueSchema(), record.value());
            lines.writeBytes(value == null ? "null".getBytes() : value);
            lines.write('\n');
        }
    }
    return lines.toByteArray();
}

byte[] avro(List<SourceRecord> records) {
    var events = records.stream().filter(record -> record.value() != null).toList();
    var bytes = new ByteArrayOutputStream();
    if (events.isEmpty()) {
        return bytes.toByteArray();
    }
    var converter = new AvroData(16);
    try (var writer = new DataFileWriter<Object>(new GenericDatumWriter<>())) {
        writer.create(converter.fromConnectSchema(events.getFirst().valueSchema()), bytes);
        for (var event : events) {
            writer.append(converter.fromConnectData(event.valueSchema(), event.value()));
        }
    } catch (IOException error) {
        throw new UncheckedIOException(error);
    }
    return bytes.toByteArray();
}

/** A file appears whole, however the process ends. */
void publish(Path path, byte[] content) {
    try {
        var draft = Files.createDirectories(path.getParent()).resolve("_draft");
        Files.move(Files.write(draft, content), path, StandardCopyOption.ATOMIC_MOVE);
    } catch (IOException error) {
        throw new UncheckedIOException(error);
    }
}
