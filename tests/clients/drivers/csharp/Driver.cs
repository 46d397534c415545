// Makes the calls that it reads, one a line. tests/clients/driving.py describes the lines.
using System.Text.Json;
using System.Text.Json.Nodes;
using ExternalEnv;

PolicyClient client = null!;
while (Console.ReadLine() is { } text)
{
    object answer;
    try
    {
        answer = new { result = await MakeCall(JsonNode.Parse(text)!) };
    }
    catch (PolicyException error)
    {
        answer = new { kind = error.GetType().Name.Replace("ConfigurationException", "ConfigurationError").Replace("Exception", ""), code = error.Code, message = error.Message };
    }
    Console.WriteLine(JsonSerializer.Serialize(answer));
}

// A value as a program would hold it.
static object Value(JsonNode? sent) => sent switch
{
    JsonObject { Count: 1 } image when image["bytes"] is JsonArray items => items.Select(each => (byte)each!).ToArray(),
    JsonObject { Count: 1 } table when table["column"] is JsonArray items => new[,] { { (float)items[0]! }, { (float)items[1]! } },
    JsonObject fields => fields.ToDictionary(each => each.Key, each => Value(each.Value)),
    JsonArray items => items.Select(Value).ToArray(),
    _ when $"{sent}" == "NaN" => double.NaN,
    _ => sent!,
};

async Task<object?> MakeCall(JsonNode line)
{
    TimeSpan? Seconds(string name) => (double?)line[name] switch
    {
        null => null,
        > 1e9 => Timeout.InfiniteTimeSpan,
        var seconds => TimeSpan.FromSeconds(seconds.Value),
    };
    var (id, observation, timeout) = ((string)line["episode"]!, Value(line["observation"]), Seconds("timeout_s"));
    switch ((string)line["call"]!)
    {
        case "connect":
            client = new(new()
            {
                Address = (string?)line["address"],
                Token = (string?)line["token"],
                CaFile = (string?)line["ca_file"],
                Timeout = timeout,
                RetryTimeout = Seconds("retry_timeout_s") ?? TimeSpan.FromSeconds(60),
            });
            break;
        case "start_episode":
            return await client.StartEpisodeAsync(id, (bool?)line["training_enabled"] ?? true);
        case "get_action" when line["fallback"] is { } fallback:
            return await client.GetActionOrAsync(id, observation, fallback, timeout);
        case "get_action":
            return await client.GetActionAsync(id, observation, timeout);
        case "get_actions":
            return await client.GetActionsAsync(line["episodes"].Deserialize<string[]>()!, (object[])Value(line["observations"]), timeout);
        case "log_action":
            await client.LogActionAsync(id, observation, line["action"]!, Value(line["action_logp"]));
            break;
        case "log_returns":
            await client.LogReturnsAsync(id, Value(line["reward"]), line["info"], (long?)line["step"], line["done"], line["truncated"]);
            break;
        case "end_episode":
            await client.EndEpisodeAsync(id, observation, (bool?)line["truncated"] ?? false);
            break;
        case "play":
            id = await client.StartEpisodeAsync();
            for (var left = (int)line["steps"]!; left > 0; left--)
            {
                await client.GetActionAsync(id, observation);
                await client.LogReturnsAsync(id, 1.0);
            }
            await client.EndEpisodeAsync(id, observation);
            break;
        default:
            await client.DisposeAsync();
            break;
    }
    return null;
}
