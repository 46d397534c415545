namespace ExternalEnv;

/// <summary>The base of all the client's errors.</summary>
public class PolicyException(string code, string message) : Exception(message)
{
    /// <summary>The server's name for the error, such as "invalid_observation".</summary>
    public string Code { get; } = code;

    internal static PolicyException Of(string code, string message) => code switch
    {
        "unknown_episode" or "episode_ended" => new UnknownEpisodeException(code, message),
        "duplicate_episode" or "episode_busy" or "too_many_episodes" or "step_gone"
            or "unknown_agent" or "bad_request" => new InvalidCallException(code, message),
        _ when code.StartsWith("invalid_") => new InvalidCallException(code, message),
        "unauthorized" => new UnauthorizedException(code, message),
        "configuration" => new ConfigurationException(code, message),
        "action_timeout" => new ActionTimeoutException(code, message),
        "server_unreachable" => new ServerUnreachableException(code, message),
        "env_closed" => new EnvClosedException(code, message),
        _ => new PolicyException(code, message),
    };
}

/// <summary>The call was refused, and changed nothing.</summary>
public class InvalidCallException(string code, string message) : PolicyException(code, message);

/// <summary>The episode is not open, as after a restart of the server. Start another.</summary>
public class UnknownEpisodeException(string code, string message) : InvalidCallException(code, message);

/// <summary>The address or an option cannot work.</summary>
public class ConfigurationException(string code, string message) : PolicyException(code, message);

/// <summary>The server needs a token, and this is not it.</summary>
public class UnauthorizedException(string code, string message) : ConfigurationException(code, message);

/// <summary>No action came in time. The episode is unchanged, so you can act yourself and log that.</summary>
public class ActionTimeoutException(string code, string message) : PolicyException(code, message);

/// <summary>The server showed no sign of life for RetryTimeout. The episodes of the call have ended.</summary>
public class ServerUnreachableException(string code, string message) : PolicyException(code, message);

/// <summary>The client or the server was closed.</summary>
public class EnvClosedException(string code, string message) : PolicyException(code, message);
