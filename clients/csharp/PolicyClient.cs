using System.Text.Json;
using System.Text.Json.Nodes;
using System.Text.Json.Serialization;

namespace ExternalEnv;

public sealed record PolicyClientOptions
{
    /// <summary>Without an address, the client reads EXTERNAL_ENV_ADDRESS and EXTERNAL_ENV_TOKEN.</summary>
    public string? Address { get; init; }

    public string? Token { internal get; init; }

    /// <summary>A PEM file with a certificate to trust, for an https address.</summary>
    public string? CaFile { get; init; }

    /// <summary>
    /// The longest that any call takes. A request for an action then throws ActionTimeoutException.
    /// Any other call returns, and is delivered in the background.
    /// </summary>
    public TimeSpan? Timeout { get; init; }

    /// <summary>How long a call without a timeout waits for a silent server. A busy one is waited for.</summary>
    public TimeSpan RetryTimeout { get; init; } = TimeSpan.FromSeconds(60);

    /// <summary>Hears the server's warnings, and of steps that are lost. By default they go to standard error.</summary>
    public Action<string>? OnWarning { get; init; }
}

/// <summary>
/// The calls of an external env. Each counts once, however often the connection is lost.
/// A value is a number for a Discrete space, an array or a list for a Box or a Tuple, and a
/// dictionary or an object for a Dict. With many agents, it is a dictionary by agent id.
/// Any thread may use a client, but it makes one request at a time. It connects with its first call.
/// </summary>
public sealed class PolicyClient(PolicyClientOptions? options = null) : IAsyncDisposable
{
    private static readonly JsonSerializerOptions Format = new() { IncludeFields = true, Converters = { new ArraysAsLists() } };
    private readonly Outbox outbox = new(options ?? new());

    /// <summary>Opens an episode and returns its id, which is a new one unless you pass yours.</summary>
    public async Task<string> StartEpisodeAsync(string? episodeId = null, bool trainingEnabled = true)
    {
        var id = episodeId ?? Transport.NewId();
        await outbox.TellAsync("start_episode", id, new() { ["training_enabled"] = trainingEnabled }).ConfigureAwait(false);
        return id;
    }

    /// <summary>Returns the policy's action, which you must then execute. The timeout replaces the client's.</summary>
    public Task<JsonNode> GetActionAsync(string episodeId, object observation, TimeSpan? timeout = null) =>
        outbox.AskAsync("get_action", [episodeId], new() { ["observation"] = Copy(observation, "observation") }, timeout);

    /// <summary>Does the same, but logs and returns the fallback if no action comes in time.</summary>
    public async Task<JsonNode> GetActionOrAsync(string episodeId, object observation, object fallback, TimeSpan? timeout = null)
    {
        var (seen, action) = (Copy(observation, "observation")!, Copy(fallback, "action")!);
        try
        {
            return await GetActionAsync(episodeId, seen, timeout).ConfigureAwait(false);
        }
        catch (ActionTimeoutException)
        {
            await LogActionAsync(episodeId, seen, action).ConfigureAwait(false);
            return action;
        }
    }

    /// <summary>Returns an action for each episode, in their order, from one forward pass.</summary>
    public async Task<JsonArray> GetActionsAsync<T>(IEnumerable<string> episodeIds, IEnumerable<T> observations, TimeSpan? timeout = null)
    {
        var ids = episodeIds.ToArray();
        JsonObject fields = new() { ["episode_ids"] = Copy(ids, "call"), ["observations"] = Copy(observations.ToList(), "observation") };
        return (await outbox.AskAsync("get_actions", ids, fields, timeout).ConfigureAwait(false)).AsArray();
    }

    /// <summary>Reports an action that you chose, with the logarithm of its probability if you know that.</summary>
    public Task LogActionAsync(string episodeId, object observation, object action, object? actionLogp = null) =>
        outbox.TellAsync("log_action", episodeId, new()
        {
            ["observation"] = Copy(observation, "observation"),
            ["action"] = Copy(action, "action"),
            ["action_logp"] = Copy(actionLogp, "action"),
        });

    /// <summary>
    /// Adds a reward to the latest action, or to the one numbered <paramref name="step"/>. A plain number is
    /// sent along with the next call. With many agents, the other arguments are dictionaries by agent id.
    /// </summary>
    public Task LogReturnsAsync(
        string episodeId, object reward, object? info = null, long? step = null, object? done = null, object? truncated = null)
    {
        JsonObject fields = new() { ["reward"] = Copy(reward, "reward") };
        if (info is not null) fields["info"] = Copy(info, "info");
        if (step is not null) fields["step"] = step;
        if (done is not null) fields["multiagent_done_dict"] = Copy(done, "call");
        if (truncated is not null) fields["truncated_dict"] = Copy(truncated, "call");
        var isPlain = fields.Count == 1 && fields["reward"] is JsonValue value
            && value.TryGetValue(out double number) && Math.Abs(number) < outbox.Transport.SafeReward;
        return outbox.TellAsync("log_returns", episodeId, fields, isPlain);
    }

    /// <summary>Pass truncated if the episode was cut off, as by a time limit, and could have gone on.</summary>
    public Task EndEpisodeAsync(string episodeId, object observation, bool truncated = false) =>
        outbox.TellAsync("end_episode", episodeId, new() { ["observation"] = Copy(observation, "observation"), ["truncated"] = truncated });

    /// <summary>Ends an episode as truncated and without its last action, if it is open.</summary>
    public Task AbandonEpisodeAsync(string episodeId) => outbox.TellAsync("abandon_episode", episodeId, []);

    /// <summary>
    /// Delivers what is left, and abandons the open episodes. It gives up once nothing has got
    /// through for Timeout, or else for RetryTimeout, but allows at least a second.
    /// </summary>
    public ValueTask DisposeAsync() => new(outbox.CloseAsync());

    private static JsonNode? Copy(object? value, string kind)
    {
        try
        {
            return JsonSerializer.SerializeToNode(value, Format);
        }
        catch (Exception error) when (error is ArgumentException or NotSupportedException or JsonException)
        {
            var problem = error is ArgumentException ? "holds NaN or infinity." : $"cannot be sent: {error.Message}";
            throw PolicyException.Of($"invalid_{kind}", $"The {kind} {problem} The episode is unchanged.");
        }
    }

    /// <summary>The serializer would write bytes as base64, and refuse an array of several dimensions.</summary>
    private sealed class ArraysAsLists : JsonConverter<Array>
    {
        public override bool CanConvert(Type type) => type == typeof(byte[]) || (type.IsArray && type.GetArrayRank() > 1);

        public override Array Read(ref Utf8JsonReader reader, Type type, JsonSerializerOptions format) =>
            throw new NotSupportedException();

        public override void Write(Utf8JsonWriter writer, Array array, JsonSerializerOptions format)
        {
            var items = array.GetEnumerator();
            void WriteAxis(int axis)
            {
                writer.WriteStartArray();
                for (var i = 0; i < array.GetLength(axis); i++)
                {
                    if (axis + 1 < array.Rank) WriteAxis(axis + 1);
                    else if (items.MoveNext()) JsonSerializer.Serialize(writer, items.Current, format);
                }
                writer.WriteEndArray();
            }
            WriteAxis(0);
        }
    }
}
