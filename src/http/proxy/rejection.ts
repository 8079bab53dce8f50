import type { GatewaySettings, HttpSettings } from '../../resources/model/http-settings';
import { XdsError } from '../../util/errors';
import { HeaderList } from '../headers';
import type { Failure } from '../response';
import { invalid } from '../router/listener-settings';

export function redirected(location: string): Failure {
  const headers = new HeaderList(['location', location]);
  return { ...invalid('has an escaped slash in its path, and was redirected', 307), headers };
}

/** Why no gateway can serve this Listener, if none can. */
export function whyUnservable(settings: HttpSettings): Failure | undefined {
  const problem =
    settings.problem ??
    settings.gatewayProblem ??
    settings.connection?.problem ??
    protocolProblem(settings.gateway);
  if (!problem) return undefined;
  const error = new XdsError('RESOURCE_INVALID', `A gateway cannot serve the Listener: ${problem}`);
  return { status: 503, error };
}

function protocolProblem(settings: GatewaySettings | undefined): string | undefined {
  const codec = settings?.codec ?? 'HTTP1';
  if (codec !== 'HTTP1') return `codec_type is ${codec}, and a gateway speaks only HTTP/1`;
  return settings?.http1?.headerCase === 'preserve'
    ? 'http_protocol_options.header_key_format.stateful_formatter is not supported'
    : undefined;
}
