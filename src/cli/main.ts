#!/usr/bin/env node
import { Command, CommanderError } from 'commander';
import { messageOf } from '../util/errors';
import { printable } from '../util/text';
import { VERSION } from '../util/version';

const FAILURE = 1;
const WRONG_USAGE = 2;

// Each command loads its own code, so that --help needs neither grpc-js nor the schema.
const program = new Command('xds-mesh')
  .description('Join an xDS service mesh from Node with no sidecar.')
  .version(VERSION)
  .showHelpAfterError('Run "xds-mesh --help" for usage.')
  .configureOutput({ outputError: (text, write) => write(text.replace(/[^\n]+/g, printable)) })
  .exitOverride()
  .addHelpText('after', '\nExample:\n  $ xds-mesh demo');

program
  .command('demo')
  .summary('watch real calls follow a canary, an outage and a TTL')
  .description(
    'Starts a control plane and three backends on loopback, and sends real gRPC calls through ' +
      'xds:///. Ends within 20 seconds. Exits with 1 if a call that should succeed fails.',
  )
  .option('--delta', 'use Delta xDS instead of State of the World')
  .addHelpText('after', '\nExample:\n  $ xds-mesh demo --delta')
  .action(async ({ delta }: { delta?: boolean }) => {
    const { runDemo } = require('./demo/demo') as typeof import('./demo/demo');
    await runDemo(delta ? 'DELTA_GRPC' : 'GRPC', process.stdout);
  });

// A reader such as `head` may leave early.
process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  if (error.code === 'EPIPE') process.exit();
  console.error(`xds-mesh: cannot write the output: ${printable(error.message)}`);
  process.exit(FAILURE);
});

program.parseAsync().catch((error: unknown) => {
  if (error instanceof CommanderError) {
    process.exitCode = error.exitCode === 0 ? 0 : WRONG_USAGE;
    return;
  }
  console.error(`xds-mesh: ${printable(messageOf(error))}`);
  process.exitCode = FAILURE;
});
