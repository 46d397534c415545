using System.Net;
using System.Net.Security;
using System.Security.Authentication;
using System.Security.Cryptography;
using System.Security.Cryptography.X509Certificates;
using System.Text;
using System.Text.Json;
using System.Text.Json.Nodes;

namespace ExternalEnv;

/// <summary>Sends one request at a time, until it is answered. Its number makes it count once.</summary>
internal sealed class Transport : IDisposable
{
    private readonly HttpClient http;
    private readonly Uri firstAddress;
    private readonly string name = NewId();
    private readonly CancellationTokenSource closed = new();
    private Uri address;
    private long seq;
    private bool isGreeted;

    /// <summary>When the server last showed a sign of life, as Environment.TickCount64.</summary>
    public long HeardAt { get; private set; }

    /// <summary>Why the latest try failed, if it did.</summary>
    public string? Problem { get; private set; }

    /// <summary>A reward below this size is sure to be accepted. It is 0 with many agents.</summary>
    public double SafeReward { get; private set; }

    public Transport(PolicyClientOptions options)
    {
        var given = options.Address ?? Environment.GetEnvironmentVariable("EXTERNAL_ENV_ADDRESS");
        var token = options.Token
            ?? (options.Address is null ? Environment.GetEnvironmentVariable("EXTERNAL_ENV_TOKEN") : null);
        if (string.IsNullOrEmpty(given))
            throw Misconfigured("There is no address. Pass one, set EXTERNAL_ENV_ADDRESS, or have "
                + "external-env start this program with --command.");
        var whole = (given.Contains("://") ? given : $"http://{given}").TrimEnd('/') + "/";
        if (!Uri.TryCreate(whole, UriKind.Absolute, out var parsed) || parsed.Scheme is not ("http" or "https"))
            throw Misconfigured($"The address is '{given}'. Pass one like 'http://127.0.0.1:9900'.");
        if (token?.Any(char.IsControl) == true)
            throw Misconfigured("The token has a line break or another control character. Remove that.");
        address = firstAddress = parsed;
        // A proxy for the web must not get the token.
        var handler = new SocketsHttpHandler { UseProxy = false, AllowAutoRedirect = false };
        handler.PooledConnectionIdleTimeout = Timeout.InfiniteTimeSpan;  // It keeps our episodes open.
        if (options.CaFile is not null) handler.SslOptions = Trusting(options.CaFile);
        var third = options.RetryTimeout.TotalSeconds / 3;
        http = new(handler) { Timeout = TimeSpan.FromSeconds(Math.Clamp(third > 0 ? third : 10, 0.5, 10)) };
        if (!string.IsNullOrEmpty(token)) http.DefaultRequestHeaders.Authorization = new("Bearer", token);
    }

    public static string NewId() => RandomNumberGenerator.GetHexString(32, lowercase: true);

    public static PolicyException Misconfigured(string message) => PolicyException.Of("configuration", message);

    public static PolicyException? ErrorOf(JsonNode? outcome) =>
        outcome is JsonObject fields && fields["error"] is JsonObject error && error["code"] is JsonValue code
            ? PolicyException.Of($"{code}", $"{error["message"]}")
            : null;

    /// <summary>Returns each call's outcome. If it throws, no call was made or the client is closed.</summary>
    public async Task<JsonArray> RequestAsync(IEnumerable<string> calls)
    {
        if (!isGreeted) NoteWelcome(await PostAsync("v1/hello", "{}").ConfigureAwait(false));
        var body = $$"""{"client":"{{name}}","seq":{{++seq}},"calls":[{{string.Join(',', calls)}}]}""";
        var reply = await PostAsync("v1/calls", body).ConfigureAwait(false);
        return reply["outcomes"] as JsonArray ?? throw Misconfigured($"{address} is not a PolicyServer.");
    }

    public void Dispose()
    {
        closed.Cancel();
        http.Dispose();
    }

    private static SslClientAuthenticationOptions Trusting(string file)
    {
        var policy = new X509ChainPolicy { TrustMode = X509ChainTrustMode.CustomRootTrust };
        policy.RevocationMode = X509RevocationMode.NoCheck;
        try { policy.CustomTrustStore.ImportFromPemFile(file); }
        catch (Exception error) when (error is IOException or CryptographicException)
        {
            throw Misconfigured($"Cannot read the certificate: {error.Message}");
        }
        return new() { CertificateChainPolicy = policy };
    }

    private void NoteWelcome(JsonObject welcome)
    {
        // With several runners, the first one says which to use.
        if (welcome["use_instead"] is JsonArray place)
        {
            var host = (string?)place[0] is { Length: > 0 } other ? other : firstAddress.Host;
            address = new UriBuilder(firstAddress) { Host = host, Port = (int)place[1]! }.Uri;
        }
        SafeReward = welcome["spaces"]?["agents"] is null ? (double?)welcome["limits"]?["magnitude"] ?? 0 : 0;
        isGreeted = true;
    }

    private async Task<JsonObject> PostAsync(string route, string body)
    {
        for (var pauseMs = 5; !closed.IsCancellationRequested; pauseMs = Math.Min(2 * pauseMs, 250))
        {
            var reply = await TryAsync(route, body).ConfigureAwait(false);
            if (reply is not null)
            {
                Problem = null;
                return ErrorOf(reply) is { } error ? throw error : reply;
            }
            await Task.Delay(pauseMs).ConfigureAwait(false);
        }
        throw PolicyException.Of("env_closed", "The client was closed.");
    }

    /// <summary>Returns null if the request may get through at another try.</summary>
    private async Task<JsonObject?> TryAsync(string route, string? body)
    {
        using var request = new HttpRequestMessage(body is null ? HttpMethod.Get : HttpMethod.Post, new Uri(address, route));
        if (body is not null) request.Content = new StringContent(body, Encoding.UTF8, "application/json");
        try
        {
            using var response = await http.SendAsync(request, closed.Token).ConfigureAwait(false);
            var reply = Parse(await response.Content.ReadAsByteArrayAsync().ConfigureAwait(false));
            if (reply is not null && (response.StatusCode == HttpStatusCode.OK || ErrorOf(reply) is not null))
            {
                HeardAt = Environment.TickCount64;
                return reply;
            }
            var problem = $"{address} answered with {(int)response.StatusCode}";
            if ((int)response.StatusCode is < 502 or > 504 && body is not null)
                throw Misconfigured($"{problem}, but not with the PolicyServer protocol. Check the address.");
            Problem = problem;  // A proxy cannot reach the server.
        }
        catch (HttpRequestException error) when (error.InnerException is AuthenticationException cause)
        {
            throw Misconfigured($"The server's certificate is not trusted: {cause.Message}");
        }
        catch (HttpRequestException error)
        {
            Problem = $"{address}: {error.Message}";
            if (error.HttpRequestError == HttpRequestError.ConnectionError) address = firstAddress;
        }
        catch (Exception error) when (error is OperationCanceledException or ObjectDisposedException)
        {
            // A server that is silent but answers a health check is only busy.
            var isBusy = body is not null && await TryAsync("healthz", null).ConfigureAwait(false) is not null;
            Problem = isBusy ? null : $"{address}: it is silent.";
        }
        return null;
    }

    private static JsonObject? Parse(byte[] text)
    {
        try { return JsonNode.Parse(text) as JsonObject; }
        catch (JsonException) { return null; }
    }
}
