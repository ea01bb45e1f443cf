"""The models of docs/results/models.md. Each comes unedited from its own library."""

import copy
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn

from random_weights import new_yolo, scenes, settle_norms, spread_yolo_scores
from support import DEVICE, Net


@dataclass
class Trial:
    model: nn.Module
    sample: object  # what is converted on
    inputs: list  # what is checked, each like the sample
    shapes: dict = field(default_factory=lambda: {"max_batch_size": 3})
    call: object = None  # takes what stands for the model, and the inputs; gives the tensors to compare
    saved: object = None  # a saved form of the model, which is converted in its place


def on_images(model, height=224, width=224, **options):
    settle_norms(model.to(DEVICE), scenes(4, height, width).to(DEVICE))
    inputs = [[scenes(count, height, width).to(DEVICE)] for count in (1, 3)]
    return Trial(model, [torch.zeros(2, 3, height, width, device=DEVICE)], inputs, **options)


def classifier(name):
    import torchvision

    model = torchvision.models.get_model(name)
    for module in model.modules():  # ViT's last layer starts as zeros, which would hide everything
        if isinstance(module, nn.Linear) and not module.weight.any():
            nn.init.normal_(module.weight, std=0.02)
    return on_images(model)


def saved_resnet(save):
    trial = classifier("resnet18")
    trial.saved = save(trial.model, tuple(trial.sample))
    return trial


def exported(model, sample):
    return torch.export.export(model, sample, dynamic_shapes=[{0: torch.export.Dim("batch", max=3)}])


def from_timm(name):
    import timm

    return on_images(timm.create_model(name))


def segmenter(name):
    import torchvision

    return on_images(torchvision.models.get_model(name, weights_backbone=None), 96, 128)


def unet():
    from segmenters import UNet

    trial = on_images(UNet(), 64, 64, shapes={"min_shapes": [(1, 3, 32, 32)], "max_shapes": [(3, 3, 160, 200)]})
    trial.inputs = [[scenes(*shape).to(DEVICE)] for shape in [(1, 32, 32), (2, 77, 50), (3, 160, 200)]]
    return trial


def segformer():
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    return on_images(SegformerForSemanticSegmentation(SegformerConfig(num_labels=19)), 128, 128)


def photograph(name, height, width):
    from skimage import data

    pixels = torch.from_numpy(getattr(data, name)()).permute(2, 0, 1)[None] / 255
    pixels = nn.functional.interpolate(pixels, (height, width), mode="bilinear", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((pixels - mean) / deviation).to(DEVICE)


def photographs(height, width):
    image = photograph("chelsea", height, width)
    return [[image], [torch.cat([image, image.flip(3), image.flip(2)])]]


def on_photographs(model, height, width, **options):
    return Trial(
        model.to(DEVICE).eval(),
        [torch.zeros(2, 3, height, width, device=DEVICE)],
        photographs(height, width),
        **options,
    )


def dinov2():
    from transformers import AutoModel

    return on_photographs(AutoModel.from_pretrained("facebook/dinov2-small"), 224, 308)


class BestObjects(nn.Module):
    def __init__(self, detr):
        super().__init__()
        self.detr = detr

    def forward(self, images):
        found = self.detr(images)
        scores, places = found.logits.softmax(-1)[..., :-1].flatten(1).topk(1)
        classes = found.logits.shape[-1] - 1
        boxes = found.pred_boxes.gather(1, (places // classes)[..., None].expand(-1, -1, 4))
        return found.logits, scores, places % classes, boxes


def detr():
    from transformers import DetrForObjectDetection

    return on_photographs(BestObjects(DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")), 256, 384)


def joined(detect, images):
    """A list with a dict for each image, as rows for the whole batch. A mask counts by its mean."""
    found = [{**d, "images": torch.full_like(d["labels"], number)} for number, d in enumerate(detect(images))]
    rows = {key: torch.cat([d[key] for d in found]) for key in found[0]}
    return {**rows, "masks": rows["masks"].mean((1, 2, 3))} if "masks" in rows else rows


def detr_to_boxes():
    from transformers import AutoImageProcessor, DetrForObjectDetection

    name, size = "facebook/detr-resnet-50", (320, 416)
    last_steps = partial(AutoImageProcessor.from_pretrained(name).post_process_object_detection, threshold=0.5)
    model = Net(
        lambda images, detr: last_steps(detr(images), target_sizes=[size] * len(images)),
        detr=DetrForObjectDetection.from_pretrained(name),
    )
    images = torch.cat([photograph(subject, *size) for subject in ("astronaut", "coffee", "chelsea")])
    return Trial(model.to(DEVICE).eval(), [images.flip(0, 3)], [[images]], {}, joined)


def rt_detr():
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    resnet18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "out_indices": [2, 3, 4]}
    config = RTDetrConfig(
        backbone_config=RTDetrResNetConfig(**resnet18),
        encoder_in_channels=[128, 256, 512],
        freeze_backbone_batch_norms=False,
        decoder_layers=3,
        num_queries=30,
    )

    def call(model, images):
        """The queries come in the order of their scores, which near-ties may change."""
        found = model(images)
        return found.logits.sort(1).values, found.pred_boxes.sort(1).values

    return on_images(RTDetrForObjectDetection(config), 160, 160, call=call)


def depth_anything():
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation

    model = DepthAnythingForDepthEstimation(DepthAnythingConfig()).to(DEVICE).eval()
    for module in model.modules():  # as they start, the depth fades to almost 0
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    inputs = [[scenes(*shape).to(DEVICE)] for shape in [(1, 56, 56), (2, 98, 154), (3, 168, 224)]]
    shapes = {"min_shapes": [(1, 3, 56, 56)], "max_shapes": [(3, 3, 168, 224)]}
    return Trial(model, [torch.zeros(2, 3, 112, 112, device=DEVICE)], inputs, shapes)


def bert():
    from transformers import BertConfig, BertModel

    def tokens(count, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (count, 1))
        return {"input_ids": torch.randint(30000, (count, length)).to(DEVICE), "attention_mask": mask.long().to(DEVICE)}

    ends = {"min_shapes": (1, 2), "max_shapes": (3, 128)}
    shapes = {end: {"input_ids": shape, "attention_mask": shape} for end, shape in ends.items()}
    return Trial(
        BertModel(BertConfig()).to(DEVICE).eval(), tokens(2, 16), [tokens(1, 2), tokens(2, 37), tokens(3, 128)], shapes
    )


def detector(name, size):
    import torchvision

    from detectors import Detector

    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=5).to(DEVICE)
    for module in model.head.modules():  # as they start, all scores nearly tie
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    settle_norms(nn.Sequential(Heads(model)), scenes(4, *size).to(DEVICE))
    inputs = [[scenes(count, *size).to(DEVICE)] for count in (1, 3)]
    return Trial(
        Detector(model, size, candidates=30, threshold=0.0).eval(), [torch.zeros(2, 3, *size, device=DEVICE)], inputs
    )


class Heads(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model.head(list(self.model.backbone(images).values()))


def whole_detector(name, size, **options):
    """With its own resizing and its own last steps, whose loop over the images needs a fixed batch."""
    import torchvision

    model = torchvision.models.get_model(name, weights_backbone=None, **options).to(DEVICE)
    for path, module in model.named_modules():  # as they start, all scores nearly tie
        if isinstance(module, (nn.Conv2d, nn.Linear)) and "head" in path and "bbox" not in path:
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    if "mask" in name:
        model.transform.postprocess = lambda results, *sizes: results
    images = [scenes(2, *size).sigmoid().to(DEVICE) for _ in range(3)]
    return Trial(settle_norms(model, images[0]), images[1:2], [images[2:]], {}, joined)


def yolo_network(images):
    """It has been called, and so keeps the anchors of these images' size."""
    import torchvision  # noqa: F401, since ultralytics takes its NMS only if it is imported

    network = new_yolo("yolo11n.yaml", nc=5).to(DEVICE)
    scorers = spread_yolo_scores(network)
    logits = settle_norms(network, images)(images)[0][:, 4:].amax(1).logit()
    for scorer in scorers:  # a tenth of the anchors pass
        scorer.bias -= logits.quantile(0.9) - torch.tensor(YOLO_THRESHOLD).logit()
    return network


def yolo_rows(batch, detect, images):
    """Each image's rows hold a box, a score and a class. `NMSModel` pads them with zeros."""
    found = [rows[rows[:, 4] > 0] for part in images.split(batch) for rows in detect(part)]
    return joined(lambda _: [{"boxes": x[:, :4], "scores": x[:, 4], "labels": x[:, 5]} for x in found], images)


def yolo(batch=2, inputs=((16, 256, 320),), **shapes):
    """Half precision changes a box in some images only, so a share of them takes many to measure."""
    network = yolo_network(scenes(8, 256, 320).to(DEVICE))
    from ultralytics.utils.nms import non_max_suppression

    model = Net(lambda x, network: non_max_suppression(network(x), YOLO_THRESHOLD), network=network).eval()
    inputs = [[scenes(*shape).to(DEVICE)] for shape in inputs]
    return Trial(model, [scenes(batch, 256, 320).to(DEVICE)], inputs, shapes, partial(yolo_rows, batch))


def yolo_nms_model():
    trial = yolo()
    from ultralytics.engine.exporter import NMSModel

    network = trial.model.network
    network.task, network.model[-1].xyxy = "detect", True  # as the exporter sets them
    settings = {"format": "engine", "dynamic": False, "max_det": 300, "iou": 0.45, "agnostic_nms": False}
    trial.model = NMSModel(network, SimpleNamespace(conf=YOLO_THRESHOLD, **settings)).eval()
    return trial


def mask_rcnn_backbone():
    import torchvision

    small = {"min_size": 128, "max_size": 160, "rpn_post_nms_top_n_test": 20, "box_detections_per_img": 5}
    whole = torchvision.models.get_model("maskrcnn_resnet50_fpn", weights_backbone=None, **small)
    trial = on_images(whole.to(DEVICE).eval().backbone, 128, 160)

    def call(backbone, images):
        """The features as the whole model gets them, which must run to its end."""
        swapped, seen = copy.copy(whole), []
        swapped._modules = {**whole._modules, "backbone": Watched(backbone, images.dtype, seen)}
        assert len(swapped(list(images.float()))) == len(images)
        return seen

    trial.call = call
    return trial


class Watched(nn.Module):
    def __init__(self, backbone, dtype, seen):
        super().__init__()
        self.backbone, self.dtype, self.seen = [backbone], dtype, seen

    def forward(self, images):
        self.seen.append({name: y.float() for name, y in self.backbone[0](images.to(self.dtype)).items()})
        return self.seen[-1]


def family(make, names):
    return {name: partial(make, name) for name in names.split()}


def whole(name, size, **options):
    return {name: partial(whole_detector, name, size, **options)}


YOLO_THRESHOLD = 0.25
SMALL = {"min_size": 128, "max_size": 192, "num_classes": 5}
# The smallest of each family comes first.
FAMILIES = {
    "AlexNet": family(classifier, "alexnet"),
    "SqueezeNet": family(classifier, "squeezenet1_1 squeezenet1_0"),
    "ResNet": family(classifier, "resnet18 resnet34 resnet50 resnet101 resnet152"),
    "Saved programs": {
        "resnet18, traced": partial(saved_resnet, torch.jit.trace),
        "resnet18, scripted": partial(saved_resnet, lambda model, _: torch.jit.script(model)),
        "resnet18, exported": partial(saved_resnet, exported),
    },
    "DenseNet": family(classifier, "densenet121 densenet161 densenet169 densenet201"),
    "VGG": family(classifier, "vgg11 vgg11_bn vgg13 vgg13_bn vgg16 vgg16_bn vgg19 vgg19_bn"),
    "ShuffleNet": family(classifier, "shufflenet_v2_x0_5 shufflenet_v2_x1_0 shufflenet_v2_x1_5 shufflenet_v2_x2_0"),
    "MNASNet": family(classifier, "mnasnet0_5 mnasnet0_75 mnasnet1_0 mnasnet1_3"),
    "MobileNet": family(classifier, "mobilenet_v2"),
    "MaxViT": family(from_timm, "maxvit_tiny_rw_224 maxvit_rmlp_small_rw_224"),
    "EfficientNet": family(classifier, "efficientnet_b0"),
    "ConvNeXt": family(classifier, "convnext_tiny"),
    "ViT": family(classifier, "vit_b_32"),
    "Swin": family(classifier, "swin_t"),
    "LR-ASPP": family(segmenter, "lraspp_mobilenet_v3_large"),
    "DeepLabV3": family(segmenter, "deeplabv3_mobilenet_v3_large deeplabv3_resnet50 deeplabv3_resnet101"),
    "FCN": family(segmenter, "fcn_resnet50 fcn_resnet101"),
    "U-Net": {"U-Net, dynamic height and width": unet},
    "SegFormer": {"SegFormer-B0": segformer},
    "DINOv2": {"facebook/dinov2-small": dinov2},
    "Depth Anything": {"Depth Anything, dynamic height and width": depth_anything},
    "DETR": {"facebook/detr-resnet-50 + topk": detr, "facebook/detr-resnet-50, to final boxes": detr_to_boxes},
    "RT-DETR": {"RT-DETR with ResNet-18": rt_detr},
    "BERT": {"BERT-base, dynamic length": bert},
    "SSDlite": {
        "SSDlite + NMS": partial(detector, "ssdlite320_mobilenet_v3_large", (320, 320)),
        **whole("ssdlite320_mobilenet_v3_large", (240, 320), num_classes=5),
    },
    "RetinaNet": {
        "RetinaNet + NMS": partial(detector, "retinanet_resnet50_fpn", (128, 160)),
        **whole("retinanet_resnet50_fpn", (120, 160), **SMALL),
    },
    "FCOS": whole("fcos_resnet50_fpn", (120, 160), **SMALL, score_thresh=0.1),
    "Faster R-CNN": {
        **whole("fasterrcnn_mobilenet_v3_large_320_fpn", (240, 320)),
        **whole("fasterrcnn_resnet50_fpn", (120, 160), **SMALL, rpn_post_nms_top_n_test=50),
    },
    "Mask R-CNN": {
        "Mask R-CNN's backbone, swapped in": mask_rcnn_backbone,
        **whole("maskrcnn_resnet50_fpn", (120, 160), **SMALL, rpn_post_nms_top_n_test=50, box_detections_per_img=10),
    },
    "YOLO": {
        "YOLO11n with non_max_suppression": yolo,
        "YOLO11n in NMSModel": yolo_nms_model,
        "YOLO11n with non_max_suppression, dynamic height and width": partial(
            yolo,
            1,
            [(8, 192, 192), (8, 256, 320), (8, 384, 288)],
            min_shapes=[(1, 3, 192, 192)],
            max_shapes=[(1, 3, 384, 384)],
        ),
    },
}
MODELS = {name: make for members in FAMILIES.values() for name, make in members.items()}
