using System.Runtime.CompilerServices;
using System.Text.Json.Nodes;

namespace ExternalEnv;

/// <summary>Sends the calls in order, from a task of its own, so that a caller can stop waiting.</summary>
internal sealed class Outbox(PolicyClientOptions options)
{
    private const int MostCallsInRequest = 1000, MostBacklog = 200_000, MostWarnings = 20;
    private static readonly TimeSpan LeastClosing = TimeSpan.FromSeconds(1), Poll = TimeSpan.FromSeconds(0.1);

    private sealed class Call
    {
        public readonly string Name, Text;
        public readonly IReadOnlyList<string> Episodes;
        /// <summary>Holds the result or the error, and never faults, since nobody may be waiting.</summary>
        public readonly TaskCompletionSource<(JsonNode?, PolicyException?)> Outcome =
            new(TaskCreationOptions.RunContinuationsAsynchronously);
        /// <summary>A call that needs no answer and cannot be refused waits, to go along with the next.</summary>
        public bool RidesAlong;
        public bool IsAwaited;

        public Call(string name, IReadOnlyList<string> episodes, JsonObject fields)
        {
            fields["call"] = name;
            if (name != "get_actions") fields["episode_id"] = episodes[0];
            (Name, Episodes, Text) = (name, episodes, fields.ToJsonString());
        }
    }

    private readonly LinkedList<Call> queue = new();  // It is the lock too.
    private readonly HashSet<string> open = [];
    private Task? sending;
    private long numReplies, numWarnings;
    private bool isBehind, isClosing;

    public Transport Transport { get; } = new(options);

    /// <summary>The server stores a provisional action only once it hears that the action has arrived.</summary>
    public async Task<JsonNode> AskAsync(string name, IReadOnlyList<string> ids, JsonObject fields, TimeSpan? wait)
    {
        wait = Finite(wait ?? options.Timeout);
        if (wait is not null) fields["provisional"] = true;
        var call = new Call(name, ids, fields);
        var result = await DeliverAsync(call, wait).ConfigureAwait(false);
        lock (queue)
        {
            if (result is null && queue.Last?.Value == call) queue.RemoveLast();
            foreach (var id in result is null || wait is null ? [] : ids) queue.AddLast(Rider("confirm_action", id));
        }
        return result ?? throw PolicyException.Of("action_timeout", "No action came in time. The episode is unchanged.");
    }

    public Task TellAsync(string name, string id, JsonObject fields, bool mayRide = false)
    {
        var call = new Call(name, [id], fields);
        lock (queue)
        {
            if (queue.Count >= MostBacklog)
                throw PolicyException.Of("action_timeout", "The client's backlog is full. Nothing has changed.");
            call.RidesAlong = mayRide && open.Contains(id) && !isClosing && queue.Count < MostCallsInRequest;
            if (call.RidesAlong) return Task.FromResult(queue.AddLast(call));
            if (name == "start_episode") open.Add(id);
            // Behind calls that are late already, it would only be late too.
            return DeliverAsync(call, isBehind ? TimeSpan.Zero : Finite(options.Timeout));
        }
    }

    public async Task CloseAsync()
    {
        TimeSpan limit;
        Task rest;
        lock (queue)
        {
            if (isClosing) return;
            limit = isBehind ? Finite(options.Timeout) ?? Finite(options.RetryTimeout) ?? TimeSpan.FromDays(1) : LeastClosing;
            foreach (var id in open) queue.AddLast(new Call("abandon_episode", [id], []));
            (isClosing, rest) = (true, sending ??= Task.Run(SendAllAsync));
        }
        for (var before = -1L; before != (before = Interlocked.Read(ref numReplies));)
            await WaitAsync(rest, limit > LeastClosing ? limit : LeastClosing);
        if (isBehind) Warn("The client was closed before the server had all its steps.");
        Transport.Dispose();
        await rest.ConfigureAwait(false);
    }

    private static Call Rider(string name, string id) => new(name, [id], []) { RidesAlong = true };

    private static TimeSpan? Finite(TimeSpan? wait) =>
        wait == Timeout.InfiniteTimeSpan || wait > TimeSpan.FromDays(40) ? null
        : wait < TimeSpan.Zero ? throw Transport.Misconfigured("A timeout is negative.") : wait;

    private static ConfiguredTaskAwaitable WaitAsync(Task task, TimeSpan wait) =>
        task.WaitAsync(wait).ConfigureAwait(ConfigureAwaitOptions.SuppressThrowing);

    /// <summary>Returns null at the deadline. The call then stays in the queue.</summary>
    private async Task<JsonNode?> DeliverAsync(Call call, TimeSpan? wait)
    {
        var (started, outcome) = (Environment.TickCount64, call.Outcome.Task);
        lock (queue)
        {
            if (isClosing) throw PolicyException.Of("env_closed", "The client was closed.");
            call.IsAwaited = true;
            queue.AddLast(call);
            sending ??= Task.Run(SendAllAsync);
        }
        string? problem = null;
        do
        {
            await WaitAsync(outcome, wait ?? Poll);
            var silence = TimeSpan.FromMilliseconds(Environment.TickCount64 - Math.Max(started, Transport.HeardAt));
            if (wait is null && silence > Finite(options.RetryTimeout)) problem = Transport.Problem;
        } while (wait is null && problem is null && !outcome.IsCompleted);
        lock (queue)
        {
            call.IsAwaited = false;
            if (outcome.IsCompleted) return outcome.Result.Item2 is { } error ? throw error : outcome.Result.Item1;
            isBehind |= problem is null;
            if (problem is null) return null;
            foreach (var id in call.Episodes) queue.AddLast(Rider("abandon_episode", id));
            open.ExceptWith(call.Episodes);
            throw PolicyException.Of("server_unreachable", $"No server answers at {problem}");
        }
    }

    private async Task SendAllAsync()
    {
        while (NextRequest() is { } calls)
        {
            JsonArray? outcomes = null;
            PolicyException? refusal = null;
            try { outcomes = await Transport.RequestAsync(calls.Select(call => call.Text)).ConfigureAwait(false); }
            catch (Exception error) { refusal = error as PolicyException ?? Transport.Misconfigured(error.Message); }
            lock (queue)
            {
                numReplies++;
                if (outcomes?.Count == calls.Count)
                {
                    foreach (var (call, outcome) in calls.Zip(outcomes)) Settle(call, outcome, Transport.ErrorOf(outcome));
                }
                else
                {
                    // No call was made. Those that rode along are not to blame, and go with the next.
                    foreach (var call in isClosing ? [] : calls.SkipLast(1).Reverse()) queue.AddFirst(call);
                    Settle(calls[^1], null, refusal ?? Transport.Misconfigured("The reply is not a PolicyServer's."));
                }
                isBehind &= queue.Any(call => !call.RidesAlong);
            }
        }
    }

    /// <summary>
    /// A request ends with its first call that can be refused, so that nothing is stored after a
    /// gap, and so that a restarted server cannot store a repeated request's steps.
    /// </summary>
    private List<Call>? NextRequest()
    {
        lock (queue)
        {
            if (queue.All(call => call.RidesAlong))
            {
                sending = null;
                return null;
            }
            List<Call> calls = [];
            do
            {
                calls.Add(queue.First!.Value);
                queue.RemoveFirst();
            } while (calls[^1].RidesAlong && calls.Count < MostCallsInRequest);
            return calls;
        }
    }

    private void Settle(Call call, JsonNode? outcome, PolicyException? error)
    {
        call.Outcome.SetResult((outcome?["result"]?.DeepClone() ?? new JsonObject(), error));
        if (outcome?["warning"] is { } warning) Warn($"{warning}");
        var id = call.Episodes.Count == 1 ? call.Episodes[0] : $"{outcome?["error"]?["episode_id"]}";
        var (isStart, isGone) = (call.Name == "start_episode", error is UnknownEpisodeException);
        if (error is null)
        {
            if (isStart) open.Add(id);
            if (call.Name is "end_episode" or "abandon_episode") open.Remove(id);
        }
        else if (!call.IsAwaited && call.Name is not ("get_action" or "get_actions" or "abandon_episode"))
        {
            // Nobody can mend this call, so the episode must not go on without it.
            if (!isGone) queue.AddFirst(Rider("abandon_episode", id));
            if (open.Remove(id)) Warn($"Steps of the episode '{id}' are lost: {error.Message}");
        }
        else if (isGone || (isStart && error.Code != "duplicate_episode"))
        {
            open.Remove(id);
        }
    }

    private void Warn(string text)
    {
        if (options.OnWarning is not null) ThreadPool.QueueUserWorkItem(options.OnWarning, text, false);
        else if (++numWarnings <= MostWarnings) Console.Error.WriteLine($"external-env: {text}");
    }
}
