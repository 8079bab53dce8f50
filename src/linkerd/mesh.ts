import type { Bootstrap } from '../bootstrap';
import { Mesh } from '../client/mesh';
import type { TargetName } from '../resources/target-name';
import { XdsError } from '../util/errors';
import { Log } from '../util/log';
import type { TargetObserver } from '../watchers/graph/target';
import type { Resources } from '../watchers/store/store';
import type { TargetHandle } from '../watchers/target-watch';
import { type LinkerdConfig, variableOf } from './config';
import { bindContext, LinkerdContext } from './context';
import { Discovery } from './destination';
import { completeDump } from './inspect/dump';
import { reword } from './inspect/words';
import type { LinkerdClientOptions } from './options';
import { canonicalName } from './target-name';

const NO_BOOTSTRAP: Bootstrap = {
  profile: 'grpc',
  servers: [],
  node: { id: '', cluster: '' },
  listenerTemplate: '%s',
};

/** A mesh whose resources are translated from Linkerd's messages. */
export class LinkerdMesh extends Mesh {
  readonly context: LinkerdContext;
  /** Unset if the destination controller has no address. */
  readonly discovery: Discovery | undefined;

  constructor(config: LinkerdConfig, options: LinkerdClientOptions) {
    const { clock, random, meterProvider } = options;
    const shared = { ...(clock && { clock }), ...(random && { random }) };
    super(NO_BOOTSTRAP, shared, new Log(options.logger));
    this.context = new LinkerdContext(config, this.env);
    bindContext(this, this.context);
    const destination = this.context.controller('destination');
    this.discovery = destination && new Discovery(destination, this.context);
    this.dialect = {
      dump: dump => completeDump(this, dump),
    };
    this.meterWith(meterProvider);
  }

  override get clientName(): string {
    return 'LinkerdClient';
  }

  override get isConnected(): boolean {
    return !this.discovery?.feeds.some(({ failure, final }) => failure && !final);
  }

  override openTarget(
    target: TargetName,
    host: string | undefined,
    observer: TargetObserver,
  ): TargetHandle {
    const name = canonicalName(target);
    if (!this.discovery) {
      const problem = `Nothing can be discovered: ${variableOf('destinationAddress')} is not set`;
      throw new XdsError('NO_SOURCE', problem);
    }
    return super.openTarget({ authority: '', name }, host && name, observer);
  }

  override explain({ name }: TargetName, error: XdsError): XdsError {
    return new XdsError(error.code, `linkerd:///${name}: ${reword(error.message)}`, {
      cause: error,
    });
  }

  protected override newScope(): Resources | undefined {
    return this.discovery?.newScope();
  }
}
