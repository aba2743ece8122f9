package seats;

import com.google.protobuf.Any;
import com.google.protobuf.InvalidProtocolBufferException;
import com.google.protobuf.Message;
import com.google.rpc.ErrorInfo;
import com.google.rpc.RetryInfo;
import io.grpc.CallOptions;
import io.grpc.ChannelCredentials;
import io.grpc.ClientInterceptors;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status.Code;
import io.grpc.StatusRuntimeException;
import io.grpc.TlsChannelCredentials;
import io.grpc.protobuf.StatusProto;
import io.grpc.stub.ClientCalls;
import io.grpc.stub.MetadataUtils;
import java.io.File;
import java.io.IOException;
import java.net.URI;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;

/** What any LapseDB client needs: a channel, a token, error reasons, and retries. */
final class Client {
  private static final long TIMEOUT_SECONDS = 30;
  private static final long LONGEST_BACKOFF_MILLISECONDS = 2_000;
  private static final Set<Code> PASSING =
      Set.of(Code.UNAVAILABLE, Code.UNKNOWN, Code.DEADLINE_EXCEEDED, Code.CANCELLED);

  private final ManagedChannel channel;
  private final Metadata headers = new Metadata();

  Client() throws IOException {
    URI endpoint = URI.create(setting("LAPSEDB_ENDPOINT").orElse("http://127.0.0.1:50051"));
    boolean plain = "http".equals(endpoint.getScheme());
    if (!plain && !"https".equals(endpoint.getScheme())) {
      throw new IllegalArgumentException("LAPSEDB_ENDPOINT must start with http:// or https://");
    }
    int port = endpoint.getPort() >= 0 ? endpoint.getPort() : plain ? 80 : 443;
    ChannelCredentials transport = plain ? InsecureChannelCredentials.create() : tls();
    channel = Grpc.newChannelBuilderForAddress(endpoint.getHost(), port, transport).build();
    var authorization = Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER);
    setting("LAPSEDB_TOKEN").ifPresent(token -> headers.put(authorization, "Bearer " + token));
  }

  private static ChannelCredentials tls() throws IOException {
    TlsChannelCredentials.Builder builder = TlsChannelCredentials.newBuilder();
    Optional<String> roots = setting("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH");
    return (roots.isPresent() ? builder.trustManager(new File(roots.get())) : builder).build();
  }

  /** An environment variable, unless it is unset or empty. */
  static Optional<String> setting(String name) {
    return Optional.ofNullable(System.getenv(name)).filter(value -> !value.isEmpty());
  }

  private static <T extends Message> Optional<T> detail(Throwable error, Class<T> type) {
    for (Any each : StatusProto.fromThrowable(error).getDetailsList()) {
      try {
        if (each.is(type)) {
          return Optional.of(each.unpack(type));
        }
      } catch (InvalidProtocolBufferException malformed) {
        error.addSuppressed(malformed);
      }
    }
    return Optional.empty();
  }

  /** The server's reason, such as THROTTLED, or the code of an error that it did not send. */
  static String reason(StatusRuntimeException error) {
    String code = error.getStatus().getCode().name();
    return detail(error, ErrorInfo.class).map(ErrorInfo::getReason).orElse(code);
  }

  static String describe(Exception error) {
    return error instanceof StatusRuntimeException failure
        ? reason(failure) + ": " + failure.getStatus().getDescription()
        : error.toString();
  }

  /**
   * Repeats a call for as long as the server is throttling, away or unsure, until interrupted.
   *
   * <p>After UNKNOWN, a timeout or a broken connection the call may have been applied, so this is
   * only for calls that are harmless twice, as all of ExpirationService's are. A patch that
   * increments is not.
   */
  <Q, R> R callRepeatable(MethodDescriptor<Q, R> method, Q request) throws InterruptedException {
    var authorized =
        ClientInterceptors.intercept(channel, MetadataUtils.newAttachHeadersInterceptor(headers));
    for (long backoff = 100; ; backoff = Math.min(2 * backoff, LONGEST_BACKOFF_MILLISECONDS)) {
      try {
        var options = CallOptions.DEFAULT.withDeadlineAfter(TIMEOUT_SECONDS, TimeUnit.SECONDS);
        return ClientCalls.blockingUnaryCall(authorized, method, options, request);
      } catch (StatusRuntimeException error) {
        if (Thread.interrupted()) {
          throw new InterruptedException();
        }
        Optional<Long> advice =
            detail(error, RetryInfo.class)
                .map(RetryInfo::getRetryDelay)
                .map(delay -> delay.getSeconds() * 1_000 + delay.getNanos() / 1_000_000);
        if (advice.isEmpty() && !PASSING.contains(error.getStatus().getCode())) {
          throw error;
        }
        long delay = advice.orElse(backoff);
        System.err.printf("%s (retrying in %d ms)%n", describe(error), delay);
        Thread.sleep(delay + 1 + ThreadLocalRandom.current().nextLong(delay / 5 + 1));
        // By default gRPC waits up to two minutes to reconnect.
        channel.resetConnectBackoff();
      }
    }
  }
}
