import com.linecorp.armeria.common.SessionProtocol;
import com.linecorp.armeria.server.Server;
import com.linecorp.armeria.server.ServerPort;
import io.unitycatalog.server.UnityCatalogServer;
import io.unitycatalog.server.utils.ServerProperties;
import java.lang.reflect.Field;

/** Runs Unity Catalog on a port of loopback, with the settings in a folder. */
void main(String[] arguments) throws Exception {
    int port = Integer.parseInt(arguments[0]);
    var folder = Path.of(arguments[1]);
    var unity = UnityCatalogServer.builder()
            .port(port)
            .serverProperties(new ServerProperties(folder.resolve("server.properties").toString()))
            .configurationFolder(folder)
            .build();

    // It has no setting for its address, and would listen on all.
    var server = (Server) field(unity, "server").get(unity);
    var config = field(server.config(), "delegate").get(server.config());
    var loopback = new ServerPort(new InetSocketAddress("127.0.0.1", port), SessionProtocol.HTTP);
    field(config, "ports").set(config, List.of(loopback));

    unity.start();
    Thread.currentThread().join();
}

Field field(Object owner, String name) throws NoSuchFieldException {
    var field = owner.getClass().getDeclaredField(name);
    field.setAccessible(true);
    return field;
}
