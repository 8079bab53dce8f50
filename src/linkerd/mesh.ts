import type { Bootstrap } from '../client/bootstrap';
import { Mesh } from '../client/mesh';
import { Log } from '../util/log';
import type { LinkerdConfig } from './config';
import { bindContext, LinkerdContext } from './context';
import type { LinkerdClientOptions } from './options';

const NO_BOOTSTRAP: Bootstrap = {
  profile: 'grpc',
  servers: [],
  node: { id: '', cluster: '' },
  listenerTemplate: '%s',
};

/** A mesh whose resources are translated from Linkerd's messages. */
export class LinkerdMesh extends Mesh {
  readonly context: LinkerdContext;

  constructor(config: LinkerdConfig, options: LinkerdClientOptions) {
    const { clock, random, meterProvider } = options;
    const shared = { ...(clock && { clock }), ...(random && { random }) };
    super(NO_BOOTSTRAP, shared, new Log(options.logger));
    this.context = new LinkerdContext(config, this.env);
    bindContext(this, this.context);
    this.meterWith(meterProvider);
  }
}
