import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin
} from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { IStatusBar } from '@jupyterlab/statusbar';
import { ITranslator, nullTranslator } from '@jupyterlab/translation';

import { Actions } from './actions';
import { COMMANDS, type IProps } from './components/common';
import { GpuModel } from './model';
import { GpuPanel } from './panel';
import { Server } from './server';
import { GpuStatus } from './status';

const PLUGIN = 'jupyter-gpumem:plugin';

function addCommands(app: JupyterFrontEnd, { model, trans }: IProps, panel: GpuPanel): void {
  const actions = new Actions(model, app.serviceManager, trans);
  const { commands } = app;
  commands.addCommand(COMMANDS.open, {
    label: trans.__('Show GPU Memory'),
    execute: () => app.shell.activateById(panel.id)
  });
  commands.addCommand(COMMANDS.load, {
    label: trans.__('Track GPU Memory in This Kernel'),
    isEnabled: () => !!model.kernel,
    execute: () => actions.guarded(actions.load())
  });
  commands.addCommand(COMMANDS.clean, {
    label: trans.__('Clean GPU Memory…'),
    isEnabled: () => !!model.kernel,
    execute: () => actions.guarded(actions.clean())
  });
  commands.addCommand(COMMANDS.release, {
    label: trans.__("Release the Kernel's GPU Memory…"),
    isEnabled: args => !!(args.kernel ?? model.kernel),
    execute: args =>
      actions.guarded(actions.release((args.kernel as string | undefined) ?? model.kernel?.id))
  });
  commands.addCommand(COMMANDS.end, {
    label: trans.__('End an Orphaned GPU Process…'),
    execute: args => actions.guarded(actions.endOrphan(args.pid as number | undefined))
  });
}

async function followSettings(registry: ISettingRegistry, model: GpuModel): Promise<void> {
  const settings = await registry.load(PLUGIN);
  const apply = () => {
    model.settings = { ...model.settings, ...settings.composite };
    model.changed();
  };
  settings.changed.connect(apply);
  apply();
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN,
  description: "Shows what holds each notebook's GPU memory, and gets it back.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ITranslator, ICommandPalette, IStatusBar, ISettingRegistry, ILayoutRestorer],
  activate: (
    app: JupyterFrontEnd,
    notebooks: INotebookTracker,
    translator: ITranslator | null,
    palette: ICommandPalette | null,
    statusBar: IStatusBar | null,
    settings: ISettingRegistry | null,
    restorer: ILayoutRestorer | null
  ) => {
    const trans = (translator ?? nullTranslator).load('jupyter_gpumem');
    const model = new GpuModel(new Server(app.serviceManager.serverSettings), notebooks);
    const props: IProps = { model, trans, run: (id, args) => void app.commands.execute(id, args) };

    const panel = new GpuPanel(props);
    app.shell.add(panel, 'right', { rank: 500 });
    restorer?.add(panel, panel.id);

    addCommands(app, props, panel);
    for (const command of Object.values(COMMANDS)) {
      palette?.addItem({ command, category: trans.__('GPU Memory') });
    }

    const item = new GpuStatus(props);
    model.hasStatusBar = !!statusBar;
    statusBar?.registerStatusItem(PLUGIN, {
      item,
      align: 'left',
      rank: 2,
      isActive: () => item.isActive,
      activeStateChanged: model.stateChanged
    });

    if (settings) {
      void followSettings(settings, model);
    }
  }
};

export default plugin;
