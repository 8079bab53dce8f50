import { status } from '@grpc/grpc-js';
import { XdsError } from '../util/errors';
import { connectionFailure, truncate } from '../util/text';
import type { StreamEnd } from './server-channel';
import type { ServerConfig } from './server-config';

/** Whether grpc-js ended the stream because a response was over our limit. */
export function isOversized({ code, details }: StreamEnd): boolean {
  return (
    code === status.RESOURCE_EXHAUSTED && /^Received message (larger|that decomp)/.test(details)
  );
}

/** Says why a discovery stream failed, and what to check. */
export function describeStreamEnd(
  end: StreamEnd,
  { uri, apiType, channelOptions }: ServerConfig,
  method?: string,
): XdsError {
  if (!end.connected) {
    return new XdsError(
      'SERVER_UNREACHABLE',
      `The xDS server at ${uri} is unreachable: ${connectionFailure(end.details)}. Check that it ` +
        'is running, and its address and credentials (`server_uri` and `channel_creds` in a gRPC bootstrap)',
    );
  }
  let advice = '';
  if (end.code === status.UNIMPLEMENTED) {
    const other = apiType === 'GRPC' ? 'DELTA_GRPC' : 'GRPC';
    advice = `. It may not serve ${method ?? apiType}: try "api_type": "${other}". The v3 API is needed`;
  } else if (isOversized(end)) {
    advice = '. The `maxResponseBytes` option sets that limit';
    if (channelOptions?.['grpc.max_receive_message_length']) {
      advice += ", unless the source's `max_receive_message_length` is lower";
    }
  }
  const outcome = `${status[end.code] ?? end.code}${end.details ? `: ${truncate(end.details, 500)}` : ''}`;
  return new XdsError(
    'STREAM_FAILED',
    `The stream to the xDS server at ${uri} ended with ${outcome}${advice}`,
  );
}
